; One pass over some axes, 16 numbers at a time. codegen.py fills in the placeholders.
;
; A unit is some rounds of the innermost loop, and a line is some units along the next axis. What a
; unit's rounds share, or add up, stays in registers. What a line's units share, or add up, has a
; column on the stack for each round. Threads claim parts, which are runs of units; each part has
; float64 sums of its own.
;
; Counters say where a round is. Each starts at 0, and has a step for each axis. Counter 0 counts
; along the axis of the lanes, counter 1 counts rounds, and the others are offsets into operands.

declare <16 x float> @llvm.masked.load.v16f32.p0(ptr, i32, <16 x i1>, <16 x float>)
declare void @llvm.masked.store.v16f32.p0(<16 x float>, ptr, i32, <16 x i1>)
declare <16 x float> @llvm.masked.gather.v16f32.v16p0(<16 x ptr>, i32, <16 x i1>, <16 x float>)
declare void @llvm.masked.scatter.v16f32.v16p0(<16 x float>, <16 x ptr>, i32, <16 x i1>)
declare double @llvm.vector.reduce.fadd.v16f64(double, <16 x double>)
declare i64 @llvm.umin.i64(i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)

define void @fused_loop(ptr %arguments) nounwind {
entry:
  ; Gives the sizes, the operands, each counter's first steps, and the table of %axes.
$arguments
  %line.length = load i64, ptr %axes
  br label %claim

claim:
  %part = atomicrmw add ptr %arguments, i64 1 monotonic
  %is.claimed = icmp ult i64 %part, %parts
  br i1 %is.claimed, label %begin, label %done

begin:
  %scaled = mul i64 %part, %units
  %first = udiv i64 %scaled, %parts
  %scaled.next = add i64 %scaled, %units
  %last = udiv i64 %scaled.next, %parts
  %part.sums = mul i64 %part, %width
  br label %line

line:
  %line.first = phi i64 [%first, %begin], [%line.last, %line.done]
  %line.skipped = urem i64 %line.first, %line.length
  %line.left = sub i64 %line.length, %line.skipped
  %line.units = call i64 @llvm.umin.i64(i64 %line.left, i64 $most_terms)
  %line.limit = add i64 %line.first, %line.units
  %line.last = call i64 @llvm.umin.i64(i64 %line.limit, i64 %last)
  br label %axis

axis:
  %axis.row = phi ptr [%axes, %line], [%axis.row.next, %axis]
  %axis.rest = phi i64 [%line.first, %line], [%axis.rest.next, %axis]
$axis_counters
  %axis.length = load i64, ptr %axis.row
  %axis.index = urem i64 %axis.rest, %axis.length
  %axis.rest.next = udiv i64 %axis.rest, %axis.length
$axis_steps
  %axis.goes = icmp ne i64 %axis.rest.next, 0
  br i1 %axis.goes, label %axis, label %line.begin

line.begin:
$line_values
  br label %line.ready

line.ready:
  br label %unit

unit:
  %unit.number = phi i64 [%line.first, %line.ready], [%unit.number.next, %unit.end]
$unit_counters
$unit_body
  br label %unit.end

unit.end:
  %unit.number.next = add i64 %unit.number, 1
  %unit.goes = icmp ult i64 %unit.number.next, %line.last
  br i1 %unit.goes, label %unit, label %line.end

line.end:
$line_end
  br label %line.done

line.done:
  %line.goes = icmp ult i64 %line.last, %last
  br i1 %line.goes, label %line, label %claim

done:
  ret void
}

; Most vectors are whole.
!0 = !{!"branch_weights", i32 16, i32 1}
