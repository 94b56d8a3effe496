; The gradient of a depthwise convolution's weights, on channels-last images, 16 channels at a time.
; depthwise.py repeats each line that has a number sign, once for each row of the window.
;
; For one row of `dy` and one column of the window, the sums of the window's rows stay in registers.
; Threads claim parts, which are runs of rows of `dy`; each part has totals of its own.

declare <16 x float> @llvm.fmuladd.v16f32(<16 x float>, <16 x float>, <16 x float>)
declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define void @fused_loop(ptr %arguments) nounwind {
entry:
$arguments
  %last.channel = sub i64 %channels, 16
  br label %claim

claim:
  %part = atomicrmw add ptr %arguments, i64 1 monotonic
  %is.claimed = icmp ult i64 %part, %parts
  br i1 %is.claimed, label %begin, label %done

begin:
  %scaled = mul i64 %part, %rows
  %first = udiv i64 %scaled, %parts
  %scaled.next = add i64 %scaled, %rows
  %last = udiv i64 %scaled.next, %parts
  %part.at = mul i64 %part, %part_size
  %part.totals = getelementptr float, ptr %totals, i64 %part.at
  br label %row

row:
  %row.number = phi i64 [%first, %begin], [%row.next, %row.end]
  %sample = udiv i64 %row.number, %dy_height
  %dy.y = urem i64 %row.number, %dy_height
  %dy.row.at = mul i64 %row.number, %dy_pitch
  %dy.row = getelementptr float, ptr %dy, i64 %dy.row.at
  %sample.y = mul i64 %sample, %x_height
  %top.padded = mul i64 %dy.y, %stride
  %top = sub i64 %top.padded, %pad
  ; A row in the padding reads the sample's first row instead, and its sum is dropped.
  %below# = mul i64 %dilation, #
  %y# = add i64 %top, %below#
  %is.inside# = icmp ult i64 %y#, %x_height
  %y.safe# = select i1 %is.inside#, i64 %y#, i64 0
  %x.row.number# = add i64 %sample.y, %y.safe#
  %x.row.at# = mul i64 %x.row.number#, %x_pitch
  %x.row# = getelementptr float, ptr %x, i64 %x.row.at#
  ; The hardware cannot foresee these strides, so each row fetches what the next one adds.
  %dy.later = getelementptr float, ptr %dy.row, i64 %dy_pitch
  %later.y = add i64 %top, %reach
  %later.number = add i64 %sample.y, %later.y
  %later.at = mul i64 %later.number, %x_pitch
  %x.later = getelementptr float, ptr %x, i64 %later.at
  br label %piece

piece:
  %piece.first = phi i64 [0, %row], [%piece.next, %piece.end]
  %piece.totals = phi ptr [%part.totals, %row], [%column.totals.next, %piece.end]
  %piece.dy.ahead = phi ptr [%dy.later, %row], [%dy.ahead, %piece.end]
  %piece.x.ahead = phi ptr [%x.later, %row], [%x.ahead, %piece.end]
  ; The last piece overlaps the one before it, rather than reach past the last channel.
  %channel = call i64 @llvm.umin.i64(i64 %piece.first, i64 %last.channel)
  br label %column

column:
  %span = phi ptr [%spans, %piece], [%span.next, %column.end]
  %column.totals = phi ptr [%piece.totals, %piece], [%column.totals.next, %column.end]
  %column.dy.ahead = phi ptr [%piece.dy.ahead, %piece], [%dy.ahead, %column.end]
  %column.x.ahead = phi ptr [%piece.x.ahead, %piece], [%x.ahead, %column.end]
  ; The pixels for which this column is inside the image: their number, and the first's offsets.
  %count = load i64, ptr %span
  %span.dy = getelementptr i64, ptr %span, i64 1
  %span.x = getelementptr i64, ptr %span, i64 2
  %dy.skipped = load i64, ptr %span.dy
  %x.skipped = load i64, ptr %span.x
  %dy.first = add i64 %dy.skipped, %channel
  %x.first = add i64 %x.skipped, %channel
  br label %pixel.test

pixel.test:
  %left = phi i64 [%count, %column], [%left.next, %pixel]
  %dy.at = phi i64 [%dy.first, %column], [%dy.at.next, %pixel]
  %x.at = phi i64 [%x.first, %column], [%x.at.next, %pixel]
  %dy.ahead = phi ptr [%column.dy.ahead, %column], [%dy.ahead.next, %pixel]
  %x.ahead = phi ptr [%column.x.ahead, %column], [%x.ahead.next, %pixel]
  %sum# = phi <16 x float> [zeroinitializer, %column], [%sum.next#, %pixel]
  %pixel.goes = icmp ne i64 %left, 0
  br i1 %pixel.goes, label %pixel, label %column.end

pixel:
  %dy.place = getelementptr float, ptr %dy.row, i64 %dy.at
  %gradient = load <16 x float>, ptr %dy.place, align 4
  %x.place# = getelementptr float, ptr %x.row#, i64 %x.at
  %input# = load <16 x float>, ptr %x.place#, align 4
  %sum.next# = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %input#, <16 x float> %gradient, <16 x float> %sum#)
  call void @llvm.prefetch.p0(ptr %dy.ahead, i32 0, i32 2, i32 1)
  call void @llvm.prefetch.p0(ptr %x.ahead, i32 0, i32 2, i32 1)
  %dy.ahead.next = getelementptr i8, ptr %dy.ahead, i64 %dy_fetch
  %x.ahead.next = getelementptr i8, ptr %x.ahead, i64 %x_fetch
  %dy.at.next = add i64 %dy.at, %channels
  %x.at.next = add i64 %x.at, %x_step
  %left.next = sub i64 %left, 1
  br label %pixel.test

column.end:
  %total.place# = getelementptr <16 x float>, ptr %column.totals, i64 #
  %total# = load <16 x float>, ptr %total.place#, align 4
  %term# = select i1 %is.inside#, <16 x float> %sum#, <16 x float> zeroinitializer
  %total.next# = fadd <16 x float> %total#, %term#
  store <16 x float> %total.next#, ptr %total.place#, align 4
  %column.totals.next = getelementptr <16 x float>, ptr %column.totals, i64 $height
  %span.next = getelementptr i64, ptr %span, i64 3
  %column.goes = icmp ult ptr %span.next, %spans_end
  br i1 %column.goes, label %column, label %piece.end

piece.end:
  %piece.next = add i64 %piece.first, 16
  %piece.goes = icmp ult i64 %piece.next, %channels
  br i1 %piece.goes, label %piece, label %row.end

row.end:
  %row.next = add i64 %row.number, 1
  %row.goes = icmp ult i64 %row.next, %last
  br i1 %row.goes, label %row, label %claim

done:
  ret void
}
