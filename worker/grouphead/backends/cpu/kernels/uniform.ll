; Fills an array as ops.Uniform says. A value of the counter gives a block of eight numbers, and
; threads take $share blocks at a time. A joined draw may begin within its first block.

declare void @llvm.masked.store.v8f32.p0(<8 x float>, ptr, i32, <8 x i1>)
declare i64 @llvm.umin.i64(i64, i64)

define void @fused_loop(ptr %arguments) {
begin:
  %all = load {i64, ptr, ptr, i64, i64, i64}, ptr %arguments
  %out = extractvalue {i64, ptr, ptr, i64, i64, i64} %all, 1
  %key.place = extractvalue {i64, ptr, ptr, i64, i64, i64} %all, 2
  %count = extractvalue {i64, ptr, ptr, i64, i64, i64} %all, 3
  %stream = extractvalue {i64, ptr, ptr, i64, i64, i64} %all, 4
  %joined = extractvalue {i64, ptr, ptr, i64, i64, i64} %all, 5
  %key = load [3 x i64], ptr %key.place
  %seed = extractvalue [3 x i64] %key, 0
  %iteration = extractvalue [3 x i64] %key, 1
  %shard = extractvalue [3 x i64] %key, 2
  %shards.before = mul i64 %shard, %joined
  %own.shard = sub i64 %shard, %shards.before
  %before = mul i64 %shards.before, %count
  %blocks.before = lshr i64 %before, 3
  %skipped = and i64 %before, 7
  %end = add i64 %count, %skipped
  %end.rounded = add i64 %end, 7
  %blocks = lshr i64 %end.rounded, 3
  %count.narrow = trunc i64 %count to i32
  %count.one = insertelement <8 x i32> poison, i32 %count.narrow, i32 0
  %counts = shufflevector <8 x i32> %count.one, <8 x i32> poison, <8 x i32> zeroinitializer
  br label %take

take:
  %start = atomicrmw add ptr %arguments, i64 $share monotonic
  %share.end = add i64 %start, $share
  %stop = call i64 @llvm.umin.i64(i64 %share.end, i64 %blocks)
  %has.work = icmp ult i64 %start, %blocks
  br i1 %has.work, label %each.block, label %done

each.block:
  %block = phi i64 [%start, %take], [%block.next, %each.block]
  %block.next = add i64 %block, 1
  ; NumPy advances the counter before its first use.
  %counter = add i64 %blocks.before, %block.next
  $philox
  %tops = lshr <8 x i32> %words, <i32 8, i32 8, i32 8, i32 8, i32 8, i32 8, i32 8, i32 8>
  %whole = sitofp <8 x i32> %tops to <8 x float>
  %unit = insertelement <8 x float> poison, float 0x3E70000000000000, i32 0
  %units = shufflevector <8 x float> %unit, <8 x float> poison, <8 x i32> zeroinitializer
  %numbers = fmul <8 x float> %whole, %units
  %block.start = shl i64 %block, 3
  %first = sub i64 %block.start, %skipped
  %first.narrow = trunc i64 %first to i32
  %first.one = insertelement <8 x i32> poison, i32 %first.narrow, i32 0
  %firsts = shufflevector <8 x i32> %first.one, <8 x i32> poison, <8 x i32> zeroinitializer
  %places = add <8 x i32> %firsts, <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7>
  %inside = icmp ult <8 x i32> %places, %counts
  %address = getelementptr float, ptr %out, i64 %first
  call void @llvm.masked.store.v8f32.p0(<8 x float> %numbers, ptr %address, i32 4, <8 x i1> %inside)
  %more = icmp ult i64 %block.next, %stop
  br i1 %more, label %each.block, label %take

done:
  ret void
}
