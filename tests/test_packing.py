import copy
import io
import pickle

import numpy as np
import pytest
import torch
from harness import EACH_BACKEND, run

from cudnn_attn import Packing, sdpa
from cudnn_attn._verify.case import make_inputs, packed
from cudnn_attn._verify.judge import Expected

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "make",
    [
        lambda device: Packing(torch.tensor([0, 2, 2, 5], device=device)),
        lambda device: Packing.from_lengths([2, 0, 3], device=device),
        lambda device: Packing.from_lengths(torch.tensor([2, 0, 3], device=device).int()),
        lambda device: Packing.from_mask(
            torch.tensor([[1, 1, 0], [0, 0, 0], [1, 1, 1]], device=device)
        ),
    ],
)
def test_each_constructor_describes_the_same_batch(make, device):
    packing = make(device)
    assert packing.cu_seqlens.tolist() == [0, 2, 2, 5]
    assert (packing.cu_seqlens.dtype, packing.cu_seqlens.device.type) == (torch.int32, device)
    assert packing.position_ids().tolist() == [0, 1, 0, 1, 2]
    tokens = packing.pack(torch.arange(1, 10, device=device).view(3, 3))
    assert tokens.tolist() == [1, 2, 7, 8, 9]
    assert packing.unpack(tokens).tolist() == [[1, 2, 0], [0, 0, 0], [7, 8, 9]]


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_may_pad_anywhere(device):
    packing = Packing.from_mask(torch.tensor([[0, 0, 1, 1], [1, 0, 1, 0]], device=device).bool())
    tokens = packing.pack(torch.arange(1, 9, device=device).view(2, 4))
    assert tokens.tolist() == [3, 4, 5, 7]
    assert packing.unpack(tokens).tolist() == [[0, 0, 3, 4], [5, 0, 7, 0]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("ids", "cu_seqlens"),
    [
        ([0, 1, 2, 0, 1], [0, 3, 5]),
        ([[0, 1, 2], [3, 4, 0]], [0, 3, 5, 6]),
        ([[7, 8, 8, 10]], [0, 2, 3, 4]),
    ],
)
def test_position_ids_start_a_sequence_at_each_row_and_each_jump(ids, cu_seqlens, device):
    ids = torch.tensor(ids, device=device)
    packing = Packing.from_position_ids(ids)
    assert packing.cu_seqlens.tolist() == cu_seqlens
    assert packing.cu_seqlens.device == ids.device
    rows = torch.atleast_2d(ids)
    assert torch.equal(packing.unpack(packing.pack(rows)), rows)


def test_pack_takes_wider_padding_and_unpack_a_longer_tail():
    packing = Packing.from_lengths([1, 2])
    assert packing.pack(torch.arange(8).view(2, 4)).tolist() == [0, 4, 5]
    assert packing.unpack(torch.tensor([1, 2, 3, 9])).tolist() == [[1, 0], [2, 3]]


def test_no_sequences():
    packing = Packing.from_lengths([])
    assert packing.cu_seqlens.tolist() == [0]
    assert packing.position_ids().tolist() == []
    assert packing.unpack(packing.pack(torch.ones(0, 4, 2))).shape == (0, 0, 2)


def test_pack_and_unpack_are_differentiable_even_after_inference_mode():
    packing = Packing.from_lengths([1, 3])
    x = torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        packing.pack(x)
    assert torch.autograd.gradcheck(lambda x: packing.unpack(packing.pack(x) ** 2), x)


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_a_snapshot(device):
    source = torch.tensor([0, 2, 5], device=device, dtype=torch.int32)
    packing = Packing(source)
    source[1] = 4
    packing.cu_seqlens[1] = 3
    assert packing.cu_seqlens.tolist() == [0, 2, 5]


@pytest.mark.parametrize("target", EACH_BACKEND)
def test_one_packing_serves_layers_of_different_shapes(target):
    lengths = [100, 0, 60]
    packing = Packing.from_lengths(lengths)
    for sizes in [{}, {"heads": 8}, {"tail": 30}, {"dim": 128}, {}]:
        case = packed(lengths, causal=True, **sizes)
        inputs = make_inputs(case, target.device, target.dtype)
        results = run(inputs, cu_seqlens=packing, causal=True, backend=target.backend)
        Expected(inputs, case.options).check(results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Packing([1, 2]), "must start at 0"),
        (lambda: Packing([0, 2**31]), "at most 2147483647 tokens"),
        (lambda: Packing.from_lengths([3, -1]), "lengths must not be negative"),
        (lambda: Packing.from_mask(torch.ones(3)), r"shape \(B, S\)"),
        (lambda: Packing.from_mask(torch.tensor([[1, 1, 2, 0]])), "1 at tokens.*got 2"),
        (lambda: Packing.from_mask(torch.tensor([[0, -torch.inf]])), "1 at tokens.*got -inf"),
        (lambda: Packing.from_position_ids(torch.zeros(1, 1, 1).long()), "ids must have"),
        (lambda: Packing([0, 3]).pack(torch.ones(1, 2)), r"\(1, 3 or more, ...\), got \(1, 2\)"),
        (lambda: Packing.from_mask(torch.ones(1, 2)).pack(torch.ones(1, 3)), r"\(1, 2, ...\)"),
        (lambda: Packing([0, 3]).unpack(torch.ones(2)), r"\(3, ...\), got \(2,\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["lengths", "mask"])
def test_a_saved_packing_holds_its_lengths_and_nothing_derived(form, device):
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]], device=device)
    packing = Packing.from_mask(mask) if form == "mask" else Packing.from_lengths([2, 3], device)
    unused_size = len(pickle.dumps(packing))
    x = torch.randn(2, 3, 1, 64, device=device, dtype=torch.bfloat16)

    def attend(packing):
        return packing.unpack(sdpa(*[packing.pack(x)] * 3, cu_seqlens=packing))

    expected, file = attend(packing), io.BytesIO()
    torch.save(packing, file)
    assert abs(len(pickle.dumps(packing)) - unused_size) < 16
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert loaded.cu_seqlens.is_cpu
    for restored in (loaded, pickle.loads(pickle.dumps(packing)), copy.deepcopy(packing)):
        assert attend(restored).equal(expected)


def test_a_mask_may_be_a_reversed_array():
    packing = Packing.from_mask(np.array([[0, 1, 1], [0, 0, 1]])[:, ::-1])
    assert packing.pack(torch.arange(6).view(2, 3)).tolist() == [0, 1, 3]
