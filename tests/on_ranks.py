"""What each rank of a real process group checks. ``test_distributed`` starts them."""

import copy
import math
import os
import random
import traceback
from datetime import timedelta
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from cudnn_attn import Packing, check_errors, distributed, sdpa
from cudnn_attn._memory import head_and_token_axes
from cudnn_attn._verify.case import MaskKind, dense, make_inputs, make_options, packed, padded
from cudnn_attn._verify.judge import differentiate
from cudnn_attn._verify.reference import reference
from cudnn_attn.distributed import _by_heads, _by_keys, _length_check

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def main(rank, count, folder, device, names):
    """Writes the outcome of each named check to a file of its own."""
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    backend, timeout = "nccl" if device == "cuda" else "gloo", timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, count, rank)
    for name in names:
        torch.manual_seed(0)
        try:
            CHECKS[name](rank, count, device)
        except BaseException:
            (folder / f"{name}-{rank}").write_text(traceback.format_exc())
            raise
        (folder / f"{name}-{rank}").write_text("ok")
    dist.destroy_process_group()


def assert_close(got, wanted, **options):
    torch.testing.assert_close(got, wanted, check_dtype=False, rtol=1e-4, atol=1e-4, **options)


def generated_case(seed, count):
    draw = random.Random(seed)
    heads, kv_heads = draw.choice([(12, 12), (12, 3), (12, 2), (12, 1), (5, 1), (5, 5), (7, 1)])
    sides = [draw.choice([None, 0, 3, 11, 99]) for _ in range(2)]
    given = {"heads": heads, "kv_heads": kv_heads, "dim": 16, "dim_v": draw.choice([16, 8])}
    given |= {"causal": draw.random() < 0.4, "window": draw.choice([None, tuple(sides)])}
    given |= {"align": draw.choice(["bottom_right", "top_left"]), "softcap": draw.choice([0, 3.0])}
    given |= {"slopes": draw.choice([None, None, "per head", "per sequence"])}
    given |= {"sinks": draw.choice([None, "learned"]), "through_lse": draw.random() < 0.3}
    tokens, cross = count * draw.randint(1, 12), draw.random() < 0.4
    tokens_kv = count * draw.randint(1, 12) if cross else tokens
    form, layout = draw.choice([packed, packed, dense, padded]), draw.choice(["bhsd", "bshd"])
    if form is dense:
        return dense(tokens=tokens, tokens_kv=tokens_kv, layout=layout, **given)
    of_q, of_kv = (sorted(draw.choices(range(n + 1), k=4)) for n in (tokens, tokens_kv))
    if form is padded:
        lengths = (draw.choice([of_q, None]), of_kv[::-1]) if cross else (of_q, None)
        return padded(*lengths, tokens=tokens, tokens_kv=tokens_kv, layout=layout, **given)
    given |= {"cu_seqlens": [0, *of_q]} | ({"cu_seqlens_kv": [0, *of_kv]} if cross else {})
    given |= draw.choice([{}, {"layout": layout}, {"max_seqlen": tokens}])
    return dense(batch=1, tokens=tokens, tokens_kv=tokens_kv, **given)


@check
def results_and_gradients_equal_one_process(rank, count, device):
    for seed in range(150 if device == "cpu" else 6):
        case = generated_case(seed, count)
        inputs, options = (
            make(case, device, torch.float32) for make in (make_inputs, make_options)
        )
        options["through_lse"] = case.through_lse
        plain = {name: x for name, x in options.items() if name != "max_seqlen"}
        wanted = differentiate(reference, *inputs, **plain)
        token = head_and_token_axes(inputs[0].ndim, options.get("layout"))[1]
        if "cu_seqlens" in options:
            options["cu_seqlens"] = [list, torch.tensor, Packing][seed % 3](options["cu_seqlens"])
        own = [x.chunk(count, token)[rank] for x in inputs]
        # One rank always divides the heads, so there the other way has to be forced.
        forced = _by_keys if count == 1 and seed % 2 else _by_heads
        with mock.patch.object(distributed, "_by_heads", forced):
            got = differentiate(distributed.sdpa, *own, return_lse=True, **options)
        for name, x in got.items():
            if name == "dsinks":
                dist.all_reduce(x)
            part = wanted[name] if name == "dsinks" else wanted[name].chunk(count, token)[rank]
            assert_close(x, part, msg=lambda text, at=(name, seed, case): f"{at}: {text}")


@check
def a_subgroup_works_alone(rank, count, device):
    group = dist.new_group(list(range(count))[-2:])
    q, size = torch.randn(8, 2, 16, device=device), min(count, 2)
    if rank < count - 2:
        with pytest.raises(ValueError, match="not in the group"):
            distributed.sdpa(q, q, q, cu_seqlens=[0, 8], group=group)
        return
    own = q.chunk(size)[dist.get_rank(group)]
    got = distributed.sdpa(own, own, own, cu_seqlens=[0, 8], causal=True, group=group)
    assert_close(
        got, sdpa(q, q, q, cu_seqlens=[0, 8], causal=True).chunk(size)[dist.get_rank(group)]
    )


@check
def bad_input_is_refused_before_any_collective(rank, count, device):
    q = torch.ones(6, 5, 16, device=device)
    bad = [
        ({"cu_seqlens": [0, 6 * count + 1]}, rf"within the {6 * count} tokens.*{count} ranks"),
        ({"cu_seqlens": [0, 5, 4]}, "never decrease"),
        ({"cu_seqlens": [0, 6], "sinks": [0.0]}, r"sinks must have the shape \(Hq,\) = \(5,\)"),
        ({"cu_seqlens": [0, 6], "max_seqlen": 5}, "max_seqlen"),
        ({"cu_seqlens": [0, 6], "window": 4}, "pair"),
        ({"cu_seqlens": [0, 6], "block_table": [[0]]}, "block_table"),
        ({}, "4-D"),
    ]
    with mock.patch.multiple(dist, all_gather=None, all_to_all_single=None):
        for options, message in bad:
            with pytest.raises(ValueError, match=message):
                distributed.sdpa(q, q, q, **options)
    if count > 1:
        with pytest.raises(ValueError, match=r"equal run.*\[6, 5, 16\].*\[5, 5, 16\].*on rank 1"):
            distributed.sdpa(*[q[: 6 - (rank == 1)]] * 3, cu_seqlens=[0, 4])


@check
def lengths_that_differ_between_ranks_raise_on_every_rank(rank, count, device):
    if count == 1:
        return
    x, message = torch.ones(4, 12, 16, device=device), f"rank {count - 1} differ"
    cu_seqlens = torch.tensor([0, 2 + (rank == count - 1), 4], device=device)
    with pytest.raises(ValueError, match=message):
        distributed.sdpa(x, x, x, cu_seqlens=cu_seqlens)
    with mock.patch.object(_length_check, "_can_read", return_value=False):  # as on a GPU
        assert distributed.sdpa(x, x, x, cu_seqlens=[0, 4 * count]).allclose(x)
        with pytest.raises(ValueError, match=message):
            distributed.sdpa(x[:, :5], x[:, :5], x[:, :5], cu_seqlens=cu_seqlens), check_errors()
    compiled = torch.compile(distributed.sdpa, fullgraph=True, backend="aot_eager")
    assert compiled(x, x, x, cu_seqlens=cu_seqlens).isnan().all()


@check
def ranks_draw_unlike_dropout_and_stay_in_step(rank, count, device):
    x = torch.ones(1, count, 32, 16, device=device)
    out = distributed.sdpa(x, x, x, dropout_p=0.5)
    assert len(out[0].flatten(1).unique(dim=0)) == count
    draws = [x.new_empty(1) for _ in range(count)]
    dist.all_gather(draws, torch.rand(1, device=device))
    assert len(torch.cat(draws).unique()) == 1


def documented_bytes(count, tokens, heads, kv_heads, dims, size):
    """What a rank sends in each pass, and holds between them, as docs/distributed.md has it."""
    a_head, lse = tokens * dims * size, 4 * tokens * heads
    if heads % count:
        return (count - 1) * a_head * kv_heads, a_head * (heads + count * kv_heads) + lse
    both = a_head * (heads + math.lcm(kv_heads, count))
    return both * (count - 1) // count, both + lse


@check
def the_bytes_are_those_in_the_docs(rank, count, device):
    for heads, kv_heads in [(12, 12), (12, 2), (5, 1)]:
        q, k, v = (
            torch.randn(8, n, 16, device=device).bfloat16().requires_grad_()
            for n in (heads, kv_heads, kv_heads)
        )
        held = {}

        def hold(x, held=held):
            held[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        def sent(gathers, exchanges):
            gathered = [
                x.args[1].nbytes for x in gathers.mock_calls if x.args[1].is_floating_point()
            ]
            exchanged = sum(x.args[1].nbytes for x in exchanges.mock_calls) // count
            gathers.reset_mock(), exchanges.reset_mock()
            return (sum(gathered) + exchanged) * (count - 1)

        with (
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        ):
            with torch.autograd.graph.saved_tensors_hooks(hold, lambda x: x):
                out = distributed.sdpa(q, k, v, cu_seqlens=[0, 3, 8 * count], causal=True)
            forward = sent(gathers, exchanges)
            out.sum().backward()
            backward = sent(gathers, exchanges)
        sends, holds = documented_bytes(count, 8, heads, kv_heads, 32, 2)
        assert (forward, backward) == (sends, sends)
        assert sum(held.values()) == holds or count == 1


@check
def a_second_derivative_raises(rank, count, device):
    def of_dtensors(x):
        x = DTensor.from_local(x, init_device_mesh(device, (count,)), [Shard(1)])
        return sdpa(x, x, x).to_local()

    def of_runs(x):
        return distributed.sdpa(x.detach(), x, x.detach())

    for attention, heads in [(of_runs, 12), (of_runs, 5), (of_dtensors, 2)]:
        x = torch.randn(1, heads, 4, 16, device=device)
        with pytest.raises(RuntimeError, match="differentiate twice"):
            torch.autograd.functional.hvp(lambda x, f=attention: f(x).sum(), x, x)


@check
def it_compiles_whole(rank, count, device):
    for heads in (12, 5, 24, 7):  # the later ones with symbolic sizes
        x = torch.randn(4, heads, 16, device=device, requires_grad=True)
        lengths = torch.tensor([0, 3, 4 * count], device=device)
        compiled = torch.compile(distributed.sdpa, fullgraph=True, backend="aot_eager")
        outs = [f(x, x, x, cu_seqlens=lengths, causal=True) for f in (compiled, distributed.sdpa)]
        assert_close(*((out, *torch.autograd.grad(out.square().sum(), x)) for out in outs))


@check
def dtensors_by_batch_or_by_head(rank, count, device):
    line = init_device_mesh(device, (count,))
    terms = {"slopes": "per sequence", "sinks": "learned", "heads": 12, "dim": 16, "tokens": 9}
    lengths, mask = [9, 0, 4, 7, 1, 9, 3], MaskKind("hqk", learned=True)
    trials = [
        (line, [Shard(0)], padded(lengths, kv_start=[1] * 7, mask=mask, **terms)),
        (line, [Shard(1)], padded(lengths, kv_heads=12, mask=mask._replace(axes="bk"), **terms)),
        (line, [Shard(2)], dense(layout="bshd", kv_heads=1, causal=True, mask=mask, **terms)),
        (line, [Shard(1)], packed([4, 5], kv_heads=6, causal=True, **terms)),
        (line, [Replicate()], dense(**terms)),
    ]
    if count == 4:
        trials.append((init_device_mesh(device, (2, 2)), [Shard(0), Shard(1)], trials[0][2]))
    for mesh, placements, case in trials:
        inputs, options = (
            make(case, device, torch.float32) for make in (make_inputs, make_options)
        )
        wanted = differentiate(reference, *inputs, **options)
        sharded = [distribute_tensor(x, mesh, placements) for x in inputs]
        if placements == [Shard(1)]:
            sinks = distribute_tensor(options["sinks"].detach(), mesh, [Shard(0)])
            options["sinks"] = sinks.requires_grad_()
        got = differentiate(sdpa, *sharded, return_lse=True, **options)
        assert got["out"].placements == got["lse"].placements == tuple(placements)
        whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in got.items()}
        assert_close(whole, wanted)

    x = distribute_tensor(torch.ones(2, 5, 8, 16, device=device), line, [Shard(2)])
    with pytest.raises(ValueError, match=r"distributed\.sdpa splits tokens"):
        sdpa(x, x, x)
    with pytest.raises(TypeError, match="all be DTensors"):
        sdpa(x, x.full_tensor(), x)
    if count > 1:
        with pytest.raises(ValueError, match="5 heads of q must divide"):
            sdpa(*[x.redistribute(placements=[Shard(1)])] * 3)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(32, 192) for _ in range(3))
        self.sinks, self.mix = torch.nn.Parameter(torch.randn(12)), torch.nn.Linear(192, 32)

    def forward(self, x, attention=sdpa):
        q, k, v = (each(x).view(*x.shape[:2], 12, 16) for each in (self.q, self.k, self.v))
        return self.mix(attention(q, k, v, layout="bshd", causal=True, sinks=self.sinks).flatten(2))


@check
def models_under_ddp_fsdp_and_tensor_parallelism(rank, count, device):
    layer, x = Layer().to(device), torch.randn(count, 2 * count, 32, device=device)
    mesh = init_device_mesh(device, (count,))
    styles = dict.fromkeys("qkv", ColwiseParallel(use_local_output=False)) | {
        "mix": RowwiseParallel()
    }

    def gradients(model, *arguments):
        model(*arguments).square().mean().backward()
        found = [each.grad for each in model.parameters()]
        return [each.full_tensor() if isinstance(each, DTensor) else each for each in found]

    wanted = gradients(copy.deepcopy(layer), x)
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        assert_close(gradients(wrap(copy.deepcopy(layer)), x[rank, None]), wanted)
        own = x.chunk(count, 1)[rank]
        assert_close(gradients(wrap(copy.deepcopy(layer)), own, distributed.sdpa), wanted)
    parallel = parallelize_module(copy.deepcopy(layer), mesh, styles)
    assert_close(gradients(parallel, x), wanted)
    parallel.zero_grad()
    assert_close(gradients(torch.compile(parallel, fullgraph=True, backend="aot_eager"), x), wanted)
