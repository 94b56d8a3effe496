; The routines of which attention.py makes a head's pass, and the loop that runs its table of calls.
; attention_code.py fills in the placeholders. Pitches and steps count bytes. No count is zero.
;
; Scores lie key by key, with a query in each lane, so that a softmax never looks across lanes.

$declarations
declare <16 x float> @llvm.masked.load.v16f32.p0(ptr, i32, <16 x i1>, <16 x float>)
declare void @llvm.masked.store.v16f32.p0(<16 x float>, ptr, i32, <16 x i1>)
declare <32 x float> @llvm.fmuladd.v32f32(<32 x float>, <32 x float>, <32 x float>)

; 32 columns of `out = a @ b`, or with %adds of `out += a @ b`. It does whole blocks of rows, so
; there must be room past the last.
define internal void @product(ptr %out, i64 %out.pitch, ptr %a, i64 %a.pitch, i64 %a.step,
                              ptr %b, i64 %b.pitch, i64 %rows, i64 %terms, i64 %adds) {
entry:
  %is.added = icmp ne i64 %adds, 0
  br label %block

block:
  %row = phi i64 [0, %entry], [%row.next, %store]
$product_start
  br label %term

term:
  %k = phi i64 [0, %block], [%k.next, %term]
  %a.at = phi i64 [0, %block], [%a.next, %term]
  %b.at = phi ptr [%b, %block], [%b.next, %term]
$product_sums
  %right = load <32 x float>, ptr %b.at, align 4
$product_term
  %a.next = add i64 %a.at, %a.step
  %b.next = getelementptr i8, ptr %b.at, i64 %b.pitch
  %k.next = add i64 %k, 1
  %term.goes = icmp ult i64 %k.next, %terms
  br i1 %term.goes, label %term, label %store

store:
$product_store
  %row.next = add i64 %row, $block_rows
  %block.goes = icmp ult i64 %row.next, %rows
  br i1 %block.goes, label %block, label %done

done:
  ret void
}

; `out = x * factor`.
define internal void @copy(ptr %out, i64 %out.pitch, ptr %x, i64 %x.pitch, i64 %rows, i64 %columns,
                           float %factor) {
entry:
$factors
  br label %line

line:
  %row = phi i64 [0, %entry], [%row.next, %line.end]
  %x.row = phi ptr [%x, %entry], [%x.next, %line.end]
  %out.row = phi ptr [%out, %entry], [%out.next, %line.end]
  br label %piece

piece:
  %column = phi i64 [0, %line], [%column.next, %piece]
$column_mask
  %x.at = getelementptr float, ptr %x.row, i64 %column
  %out.at = getelementptr float, ptr %out.row, i64 %column
  %old = call <16 x float> @llvm.masked.load.v16f32.p0(ptr %x.at, i32 4, <16 x i1> %column.mask,
    <16 x float> zeroinitializer)
  %new = fmul <16 x float> %old, %factors
  call void @llvm.masked.store.v16f32.p0(<16 x float> %new, ptr %out.at, i32 4,
    <16 x i1> %column.mask)
  %column.next = add i64 %column, 16
  %piece.goes = icmp ult i64 %column.next, %columns
  br i1 %piece.goes, label %piece, label %line.end

line.end:
  %x.next = getelementptr i8, ptr %x.row, i64 %x.pitch
  %out.next = getelementptr i8, ptr %out.row, i64 %out.pitch
  %row.next = add i64 %row, 1
  %line.goes = icmp ult i64 %row.next, %rows
  br i1 %line.goes, label %line, label %done

done:
  ret void
}

; `out = x' * factor`, in squares of 16. The rows and columns are those of x.
define internal void @transpose(ptr %out, i64 %out.pitch, ptr %x, i64 %x.pitch, i64 %rows,
                                i64 %columns, float %factor) {
entry:
$factors
  br label %band

band:
  %row = phi i64 [0, %entry], [%row.next, %band.end]
$row_mask
  br label %square

square:
  %column = phi i64 [0, %band], [%column.next, %square]
$column_mask
$square
  %column.next = add i64 %column, 16
  %square.goes = icmp ult i64 %column.next, %columns
  br i1 %square.goes, label %square, label %band.end

band.end:
  %row.next = add i64 %row, 16
  %band.goes = icmp ult i64 %row.next, %rows
  br i1 %band.goes, label %band, label %done

done:
  ret void
}

; In place, for 16 queries. The first sees the keys up to %last, and each later one a key more.
define internal void @softmax(ptr %scores, i64 %keys, i64 %last) {
entry:
  %last.narrow = trunc i64 %last to i32
  %last.one = insertelement <16 x i32> poison, i32 %last.narrow, i32 0
  %last.all = shufflevector <16 x i32> %last.one, <16 x i32> poison, <16 x i32> zeroinitializer
  %lasts = add <16 x i32> %last.all, $lanes
  br label %max

max:
  %i = phi i64 [0, %entry], [%i.next, %max]
  %ahead = phi <16 x i32> [%lasts, %entry], [%ahead.next, %max]
  %largest = phi <16 x float> [splat (float 0xFFF0000000000000), %entry], [%largest.next, %max]
  %i.at = getelementptr <32 x float>, ptr %scores, i64 %i
  %raw = load <16 x float>, ptr %i.at
  %is.seen = icmp sge <16 x i32> %ahead, zeroinitializer
  %masked = select <16 x i1> %is.seen, <16 x float> %raw,
    <16 x float> splat (float 0xFFF0000000000000)
  store <16 x float> %masked, ptr %i.at
  %is.larger = fcmp ogt <16 x float> %masked, %largest
  %largest.next = select <16 x i1> %is.larger, <16 x float> %masked, <16 x float> %largest
  %ahead.next = sub <16 x i32> %ahead, splat (i32 1)
  %i.next = add i64 %i, 1
  %max.goes = icmp ult i64 %i.next, %keys
  br i1 %max.goes, label %max, label %max.end

max.end:
  %has.no.key = fcmp oeq <16 x float> %largest.next, splat (float 0xFFF0000000000000)
  %peak = select <16 x i1> %has.no.key, <16 x float> zeroinitializer, <16 x float> %largest.next
  br label %sum

sum:
  %j = phi i64 [0, %max.end], [%j.next, %sum]
  %total = phi <16 x float> [zeroinitializer, %max.end], [%total.next, %sum]
  %j.at = getelementptr <32 x float>, ptr %scores, i64 %j
  %score = load <16 x float>, ptr %j.at
  %gap = fsub <16 x float> %score, %peak
  ; A weight below exp(-60) is lost in the sum, and its products would be subnormal, which is slow.
  %is.lost = fcmp olt <16 x float> %gap, splat (float -60.0)
  %exponent = select <16 x i1> %is.lost, <16 x float> zeroinitializer, <16 x float> %gap
$exp
  %power = select <16 x i1> %is.lost, <16 x float> zeroinitializer, <16 x float> $exp_result
  store <16 x float> %power, ptr %j.at
  %total.next = fadd <16 x float> %total, %power
  %j.next = add i64 %j, 1
  %sum.goes = icmp ult i64 %j.next, %keys
  br i1 %sum.goes, label %sum, label %sum.end

sum.end:
  %is.empty = fcmp oeq <16 x float> %total.next, zeroinitializer
  %divisor = select <16 x i1> %is.empty, <16 x float> splat (float 1.0), <16 x float> %total.next
  %share = fdiv <16 x float> splat (float 1.0), %divisor
  br label %scale

scale:
  %k = phi i64 [0, %sum.end], [%k.next, %scale]
  %k.at = getelementptr <32 x float>, ptr %scores, i64 %k
  %unscaled = load <16 x float>, ptr %k.at
  %weight = fmul <16 x float> %unscaled, %share
  store <16 x float> %weight, ptr %k.at
  %k.next = add i64 %k, 1
  %scale.goes = icmp ult i64 %k.next, %keys
  br i1 %scale.goes, label %scale, label %done

done:
  ret void
}

; Turns the gradient of the weights into that of the scores, for 32 queries.
define internal void @softmax_gradient(ptr %gradient, ptr %weights, i64 %keys) {
entry:
  br label %sum

sum:
  %i = phi i64 [0, %entry], [%i.next, %sum]
  %overlap = phi <32 x float> [zeroinitializer, %entry], [%overlap.next, %sum]
  %g.at = getelementptr <32 x float>, ptr %gradient, i64 %i
  %w.at = getelementptr <32 x float>, ptr %weights, i64 %i
  %g = load <32 x float>, ptr %g.at, align 64
  %w = load <32 x float>, ptr %w.at, align 64
  %overlap.next = call <32 x float> @llvm.fmuladd.v32f32(<32 x float> %g, <32 x float> %w,
    <32 x float> %overlap)
  %i.next = add i64 %i, 1
  %sum.goes = icmp ult i64 %i.next, %keys
  br i1 %sum.goes, label %sum, label %map

map:
  %j = phi i64 [0, %sum], [%j.next, %map]
  %old.at = getelementptr <32 x float>, ptr %gradient, i64 %j
  %weight.at = getelementptr <32 x float>, ptr %weights, i64 %j
  %old = load <32 x float>, ptr %old.at, align 64
  %weight = load <32 x float>, ptr %weight.at, align 64
  %centred = fsub <32 x float> %old, %overlap.next
  %new = fmul <32 x float> %centred, %weight
  store <32 x float> %new, ptr %old.at, align 64
  %j.next = add i64 %j, 1
  %map.goes = icmp ult i64 %j.next, %keys
  br i1 %map.goes, label %map, label %done

done:
  ret void
}

; `x *= factors`, for 32 queries.
define internal void @multiply(ptr %x, ptr %factors, i64 %keys) {
entry:
  br label %map

map:
  %i = phi i64 [0, %entry], [%i.next, %map]
  %x.at = getelementptr <32 x float>, ptr %x, i64 %i
  %factor.at = getelementptr <32 x float>, ptr %factors, i64 %i
  %old = load <32 x float>, ptr %x.at, align 64
  %factor = load <32 x float>, ptr %factor.at, align 64
  %new = fmul <32 x float> %old, %factor
  store <32 x float> %new, ptr %x.at, align 64
  %i.next = add i64 %i, 1
  %goes = icmp ult i64 %i.next, %keys
  br i1 %goes, label %map, label %done

done:
  ret void
}

; Dropout's factors, from the numbers of a Uniform op: row r starts at number `first + r * step`.
; %joined is the size of a joined draw, or 0. It writes up to 7 numbers past either end of a row.
define internal void @draw(ptr %out, i64 %pitch, i64 %rows, i64 %columns, ptr %key, i64 %stream,
                           i64 %joined, i64 %first, i64 %step, float %ratio, float %gain) {
entry:
  %seed = load i64, ptr %key
  %iteration.at = getelementptr i64, ptr %key, i64 1
  %iteration = load i64, ptr %iteration.at
  %shard.at = getelementptr i64, ptr %key, i64 2
  %shard = load i64, ptr %shard.at
  %is.joined = icmp ne i64 %joined, 0
  %own.shard = select i1 %is.joined, i64 0, i64 %shard
  %skipped = mul i64 %shard, %joined
  %origin = add i64 %skipped, %first
  %ratio.one = insertelement <8 x float> poison, float %ratio, i32 0
  %ratios = shufflevector <8 x float> %ratio.one, <8 x float> poison, <8 x i32> zeroinitializer
  %gain.one = insertelement <8 x float> poison, float %gain, i32 0
  %gains = shufflevector <8 x float> %gain.one, <8 x float> poison, <8 x i32> zeroinitializer
  br label %line

line:
  %row = phi i64 [0, %entry], [%row.next, %line.end]
  %start = phi i64 [%origin, %entry], [%start.next, %line.end]
  %out.row = phi ptr [%out, %entry], [%out.next, %line.end]
  %first.block = lshr i64 %start, 3
  %early = and i64 %start, 7
  %first.column = sub i64 0, %early
  br label %eight

eight:
  %block = phi i64 [%first.block, %line], [%counter, %eight]
  %column = phi i64 [%first.column, %line], [%column.next, %eight]
  ; NumPy advances the counter before its first use.
  %counter = add i64 %block, 1
$philox
  %high = lshr <8 x i32> %words, splat (i32 8)
  %whole = sitofp <8 x i32> %high to <8 x float>
  %noise = fmul <8 x float> %whole, splat (float 0x3E70000000000000)
  %is.kept = fcmp oge <8 x float> %noise, %ratios
  %factors = select <8 x i1> %is.kept, <8 x float> %gains, <8 x float> zeroinitializer
  %out.at = getelementptr float, ptr %out.row, i64 %column
  store <8 x float> %factors, ptr %out.at, align 4
  %column.next = add i64 %column, 8
  %eight.goes = icmp slt i64 %column.next, %columns
  br i1 %eight.goes, label %eight, label %line.end

line.end:
  %start.next = add i64 %start, %step
  %out.next = getelementptr i8, ptr %out.row, i64 %pitch
  %row.next = add i64 %row, 1
  %line.goes = icmp ult i64 %row.next, %rows
  br i1 %line.goes, label %line, label %done

done:
  ret void
}

; Takes an array of int64: two counters at zero, the units, the heads, the calls, and their table.
; A unit is one head of one sample. A call is four rows of 12: its routine and arguments, and what
; these grow by with each sample, each head, and each thread, which has scratch memory of its own.
define void @fused_loop(ptr %arguments) nounwind {
entry:
  %thread = atomicrmw add ptr %arguments, i64 1 monotonic
  %claimed = getelementptr i64, ptr %arguments, i64 1
  %units.at = getelementptr i64, ptr %arguments, i64 2
  %units = load i64, ptr %units.at
  %heads.at = getelementptr i64, ptr %arguments, i64 3
  %heads = load i64, ptr %heads.at
  %calls.at = getelementptr i64, ptr %arguments, i64 4
  %calls = load i64, ptr %calls.at
  %table = getelementptr i64, ptr %arguments, i64 5
  br label %claim

claim:
  %unit = atomicrmw add ptr %claimed, i64 1 monotonic
  %sample = udiv i64 %unit, %heads
  %head = urem i64 %unit, %heads
  %is.claimed = icmp ult i64 %unit, %units
  br i1 %is.claimed, label %call, label %done

call:
  %number = phi i64 [0, %claim], [%number.next, %called]
  %entry.at = getelementptr [48 x i64], ptr %table, i64 %number
$dispatch

called:
  %number.next = add i64 %number, 1
  %goes = icmp ult i64 %number.next, %calls
  br i1 %goes, label %call, label %claim

done:
  ret void
}
