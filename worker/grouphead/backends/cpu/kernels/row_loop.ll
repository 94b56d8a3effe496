; Maps and sums that work row by row. rows.py fills in the placeholders.
;
; Threads claim parts, which are blocks of rows. Each part has sums of its own for the columns, and
; each thread has rows of its own for the values that it keeps between traversals.

$declarations
declare <16 x float> @llvm.masked.load.v16f32.p0(ptr, i32, <16 x i1>, <16 x float>)
declare void @llvm.masked.store.v16f32.p0(<16 x float>, ptr, i32, <16 x i1>)
declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define void @fused_loop(ptr %arguments) nounwind {
entry:
  ; Gives %sums, %kept, %parts, %block, %rows, %length, %padded, and the operands.
$arguments
  %threads = getelementptr i64, ptr %arguments, i64 1
  %thread = atomicrmw add ptr %threads, i64 1 monotonic
  %lanes = and i64 %length, 15
  %plain = sub i64 %length, %lanes
  %has.tail = icmp ne i64 %lanes, 0
  %lanes.narrow = trunc i64 %lanes to i32
  %lanes.one = insertelement <16 x i32> poison, i32 %lanes.narrow, i32 0
  %lanes.all = shufflevector <16 x i32> %lanes.one, <16 x i32> poison, <16 x i32> zeroinitializer
  %lane = add <16 x i32> zeroinitializer, <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7,
    i32 8, i32 9, i32 10, i32 11, i32 12, i32 13, i32 14, i32 15>
  %mask = icmp ugt <16 x i32> %lanes.all, %lane
  br label %claim

claim:
  %part = atomicrmw add ptr %arguments, i64 1 monotonic
  %is.claimed = icmp ult i64 %part, %parts
  br i1 %is.claimed, label %begin, label %done

begin:
  %first = mul i64 %part, %block
  %bound = add i64 %first, %block
  %last = call i64 @llvm.umin.i64(i64 %bound, i64 %rows)
  br label %next

next:
  %row = phi i64 [%first, %begin], [%row.next, %end]
  %row.next = add i64 %row, 1
  %start = mul i64 %row, %length
  %start.next = add i64 %start, %length
$row
  br label %end

end:
  %row.goes = icmp ult i64 %row.next, %last
  br i1 %row.goes, label %next, label %claim

done:
  ret void
}
