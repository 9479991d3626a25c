"""A NaN or an overflow shows in its own sequence, and in no other."""

import pytest
import torch
from harness import EACH_BACKEND, run

from cudnn_attn._verify.case import make_inputs, packed, padded, with_lengths_on
from cudnn_attn._verify.judge import RESULTS, Expected

LENGTHS = [70, 30, 150]
FORMS = {
    "packed": (packed(LENGTHS, causal=True), slice(70, 100), 80),
    "packed-full": (packed(LENGTHS), slice(70, 100), 70),
    "padded": (padded(LENGTHS, layout="bshd"), 1, (1, 10)),
}
SPOILS = {"q": "out", "k": "dq", "v": "out", "dout": "dv"}


@pytest.mark.parametrize("target", EACH_BACKEND)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("tensor", SPOILS)
@pytest.mark.parametrize("form", FORMS)
def test_a_bad_value_stays_in_its_sequence(form, tensor, value, target):
    case, sequence, token = FORMS[form]
    inputs = make_inputs(case, target.device, target.dtype)
    expected = Expected(inputs, case.options)
    inputs[list(SPOILS).index(tensor)][token] = value

    results = run(inputs, backend=target.backend, **with_lengths_on(target.device, case.options))

    assert not results[SPOILS[tensor]][sequence].isfinite().all()
    for name in RESULTS:
        results[name][sequence] = expected.exact[name][sequence]
    expected.check(results)
