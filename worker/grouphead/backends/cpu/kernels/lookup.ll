; Gather and ScatterAdd between a table of (outer, entries, inner) and (outer, picks, inner) rows.
; lookup.py fills in what is done to a vector and to a single number of a row, and to each number
; of a row whose index names no entry. In them %whole points into the table, and %part into the rows.

define void @fused_loop(ptr %arguments) {
begin:
  %all = load {ptr, ptr, ptr, i64, i64, i64, i64}, ptr %arguments
  %table = extractvalue {ptr, ptr, ptr, i64, i64, i64, i64} %all, 0
  %rows = extractvalue {ptr, ptr, ptr, i64, i64, i64, i64} %all, 1
  %indices = extractvalue {ptr, ptr, ptr, i64, i64, i64, i64} %all, 2
  %outer = extractvalue {ptr, ptr, ptr, i64, i64, i64, i64} %all, 3
  %entries = extractvalue {ptr, ptr, ptr, i64, i64, i64, i64} %all, 4
  %inner = extractvalue {ptr, ptr, ptr, i64, i64, i64, i64} %all, 5
  %picks = extractvalue {ptr, ptr, ptr, i64, i64, i64, i64} %all, 6
  %limit = sitofp i64 %entries to float
  %in.vectors = and i64 %inner, -16
  br label %each.slab

each.slab:
  %slab = phi i64 [0, %begin], [%slab.next, %slab.done]
  %first.entry = mul i64 %slab, %entries
  %first.row = mul i64 %slab, %picks
  br label %each.pick

each.pick:
  %pick = phi i64 [0, %each.slab], [%pick.next, %pick.done]
  %row = add i64 %first.row, %pick
  %row.offset = mul i64 %row, %inner
  %row.start = getelementptr float, ptr %rows, i64 %row.offset
  %index.place = getelementptr float, ptr %indices, i64 %pick
  %index = load float, ptr %index.place
  %not.below = fcmp ogt float %index, -1.0
  %not.above = fcmp olt float %index, %limit
  %is.entry = and i1 %not.below, %not.above
  br i1 %is.entry, label %found, label %missing

missing:
  %missing.at = phi i64 [0, %each.pick], [%missing.next, %missing]
  %missing.part = getelementptr float, ptr %row.start, i64 %missing.at
  $missing
  %missing.next = add i64 %missing.at, 1
  %missing.more = icmp slt i64 %missing.next, %inner
  br i1 %missing.more, label %missing, label %pick.done

found:
  %entry = fptosi float %index to i64
  %table.row = add i64 %first.entry, %entry
  %entry.offset = mul i64 %table.row, %inner
  %entry.start = getelementptr float, ptr %table, i64 %entry.offset
  br label %vector.test

vector.test:
  %vector.at = phi i64 [0, %found], [%vector.next, %vector]
  %vector.more = icmp slt i64 %vector.at, %in.vectors
  br i1 %vector.more, label %vector, label %single.test

vector:
  %vector.whole = getelementptr float, ptr %entry.start, i64 %vector.at
  %vector.part = getelementptr float, ptr %row.start, i64 %vector.at
  $vector
  %vector.next = add i64 %vector.at, 16
  br label %vector.test

single.test:
  %single.at = phi i64 [%vector.at, %vector.test], [%single.next, %single]
  %single.more = icmp slt i64 %single.at, %inner
  br i1 %single.more, label %single, label %pick.done

single:
  %single.whole = getelementptr float, ptr %entry.start, i64 %single.at
  %single.part = getelementptr float, ptr %row.start, i64 %single.at
  $single
  %single.next = add i64 %single.at, 1
  br label %single.test

pick.done:
  %pick.next = add i64 %pick, 1
  %pick.more = icmp slt i64 %pick.next, %picks
  br i1 %pick.more, label %each.pick, label %slab.done

slab.done:
  %slab.next = add i64 %slab, 1
  %slab.more = icmp slt i64 %slab.next, %outer
  br i1 %slab.more, label %each.slab, label %done

done:
  ret void
}
