  ; One pass along a row: 16 numbers at a time, and then what is left.
  br label %$traversal.start
$traversal.start:
  br label %$traversal.test
$traversal.test:
  %$traversal.at = phi i64 [0, %$traversal.start], [%$traversal.next, %$traversal.plain]
$running
  %$traversal.goes = icmp ult i64 %$traversal.at, %plain
  br i1 %$traversal.goes, label %$traversal.plain, label %$traversal.rest
$traversal.plain:
$plain
  %$traversal.next = add i64 %$traversal.at, 16
  br label %$traversal.test
$traversal.rest:
  br i1 %has.tail, label %$traversal.masked, label %$traversal.done
$traversal.masked:
$masked
  br label %$traversal.done
$traversal.done:
$totals
