  ; One pass along a row: 16 numbers at a time, and then what is left.
  br label %$sweep.start
$sweep.start:
  br label %$sweep.test
$sweep.test:
  %$sweep.at = phi i64 [0, %$sweep.start], [%$sweep.next, %$sweep.plain]
$running
  %$sweep.goes = icmp ult i64 %$sweep.at, %plain
  br i1 %$sweep.goes, label %$sweep.plain, label %$sweep.rest
$sweep.plain:
$plain
  %$sweep.next = add i64 %$sweep.at, 16
  br label %$sweep.test
$sweep.rest:
  br i1 %has.tail, label %$sweep.masked, label %$sweep.done
$sweep.masked:
$masked
  br label %$sweep.done
$sweep.done:
$totals
