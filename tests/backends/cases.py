"""Every conformance case, as data: for this suite, and for tests that only compile or plan ops."""

from dataclasses import replace

from tests.backends.cases_attention import attention_cases
from tests.backends.cases_dense import dense_cases
from tests.backends.cases_image import image_cases
from tests.backends.cases_layers import layer_cases, local_response_cases
from tests.backends.cases_loops import loop_cases
from tests.backends.cases_rows import row_cases
from tests.backends.cases_scan import scan_cases


def _named(cases, suffix=""):
    return [
        replace(case, name=f"{type(case.ops[0]).__name__}-{case.name}{suffix}") for case in cases
    ]


CASES = (
    *_named(dense_cases()),
    *_named(image_cases(channels_last=False), "-nchw"),
    *_named(image_cases(channels_last=True), "-nhwc"),
    *_named(loop_cases()),
    *_named(row_cases()),
    *_named(scan_cases()),
    *_named(layer_cases()),
    *_named(attention_cases()),
    *_named(local_response_cases(channels_last=False), "-nchw"),
    *_named(local_response_cases(channels_last=True), "-nhwc"),
)
