"""Runs packs through tiny random models, and compares each document with its result alone.

`python tests/pack_sweep.py [model_type ...]` prints the outcome for each model type.
"""

import copy
import inspect
import sys
import warnings
from collections import defaultdict
from itertools import accumulate
from unittest import mock

import torch
import transformers
from tiny_models import assert_close, make_config, make_pair, padding, token_ids
from transformers.models.auto import modeling_auto

from cudnn_attn import UnsupportedError
from cudnn_attn.transformers import _attention

AUTO_CLASSES = {
    transformers.AutoModel: modeling_auto.MODEL_MAPPING_NAMES,
    transformers.AutoModelForCausalLM: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    transformers.AutoModelForMaskedLM: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    transformers.AutoModelForImageTextToText: (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    ),
    transformers.AutoModelForTextEncoding: modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
}
MODEL_TYPES = sorted({name for names in AUTO_CLASSES.values() for name in names})
PACK_FORMATS = "position_ids", "cu_seq_lens_q", "padded"
LENGTHS = [8, 3, 10]
MAX_PARAMETERS = 150_000_000


def run_model(model, input_ids, **inputs):
    """The first output for each token."""
    parameters = inspect.signature(model.forward).parameters
    if "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = input_ids
    if hasattr(model, "logit_scale") and hasattr(model, "text_model"):  # CLIP and its like
        inputs["pixel_values"] = torch.ones(len(input_ids), 3, 24, 24)
    with torch.no_grad():
        output = model(input_ids=input_ids, **inputs)
    states = getattr(output, "text_model_output", output)[0]
    assert states.shape[:2] == input_ids.shape
    return states


def check_pack(eager, ours, pack_format):
    documents = token_ids(1, sum(LENGTHS)).split(LENGTHS, 1)
    input_ids, position_ids = torch.cat(documents, 1), [torch.arange(n)[None] for n in LENGTHS]
    inputs, alone = {"position_ids": torch.cat(position_ids, 1)}, [{} for _ in LENGTHS]
    if pack_format == "cu_seq_lens_q":
        cu_seqlens = torch.tensor([0, *accumulate(LENGTHS)], dtype=torch.int32)
        inputs = {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens}
    else:
        alone = [{"position_ids": x} for x in position_ids]
    if pack_format == "padded":
        inputs["attention_mask"] = torch.ones_like(input_ids)
        alone = [{"position_ids": x, "attention_mask": torch.ones_like(x)} for x in position_ids]
        inputs = {name: torch.nn.functional.pad(x, (0, 3)) for name, x in inputs.items()}
        input_ids = torch.nn.functional.pad(input_ids, (0, 3))
    actual = run_model(ours, input_ids, **inputs)[:, : sum(LENGTHS)]
    expected = [run_model(eager, x, **each) for x, each in zip(documents, alone, strict=True)]
    assert_close(actual, torch.cat(expected, 1))


def check_padded_batch(eager, ours):
    """One document in each row is what a rejection recommends, so it must match `eager`."""
    keep = padding("right")
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(_attention, "sdpa", wraps=_attention.sdpa) as sdpa,
    ):
        warnings.simplefilter("always")
        actual = run_model(ours, token_ids(*keep.shape), attention_mask=keep)
    expected = run_model(eager, token_ids(*keep.shape), attention_mask=keep)
    assert_close(actual[keep.bool()], expected[keep.bool()])
    assert sdpa.called != any("never calls cudnn_attn" in str(x.message) for x in caught)


def can_build(model_type, auto):
    """Whether a tiny model with eager attention runs on token ids."""
    try:
        config = make_config(model_type)
        with torch.device("meta"):
            model = auto.from_config(copy.deepcopy(config), attn_implementation="eager")
        takes_tokens = "input_ids" in inspect.signature(model.forward).parameters
        if not takes_tokens or model.num_parameters() > MAX_PARAMETERS:
            return False
        model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32)
        run_model(model.eval(), token_ids(1, sum(LENGTHS)))
    except Exception:  # an invalid tiny config, a missing dependency or a required image
        return False
    return True


def iterate_results(model_type, auto):
    """Yields whether each pack format is served. A wrong result raises."""
    try:
        eager, ours = make_pair(make_config(model_type), auto)
        if model_type == "kolibri1_1":  # on a padded batch, its eager and sdpa results differ
            eager.set_attn_implementation("sdpa")
        check_padded_batch(eager, ours)
    except UnsupportedError as error:
        assert 'attn_implementation="eager"' in str(error)  # noqa: PT017
        yield False
        return
    for pack_format in PACK_FORMATS:
        try:
            check_pack(eager, ours, pack_format)
            yield True
        except UnsupportedError as error:
            assert type(ours).__name__ in str(error)  # noqa: PT017
            assert "padded batch" in str(error)  # noqa: PT017
            yield False


def get_outcome(model_type):
    """The row of the table in docs/transformers.md, or None if no class of this type was built."""
    results = {
        is_served
        for auto, class_names in AUTO_CLASSES.items()
        if model_type in class_names and can_build(model_type, auto)
        for is_served in iterate_results(model_type, auto)
    }
    if len(results) != 1:
        return "Depends on the class" if results else None
    return "Correct" if results.pop() else "Rejected"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    types_by_outcome = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_TYPES:
        try:
            outcome = get_outcome(model_type)
        except Exception as error:
            print(model_type, repr(error), file=sys.stderr)
            outcome = "Failed"
        types_by_outcome[outcome or "Not built"].append(f"`{model_type}`")
    for outcome, names in sorted(types_by_outcome.items()):
        print(f"| {outcome} | {len(names)} | {', '.join(names)} |")
    sys.exit("Failed" in types_by_outcome)


if __name__ == "__main__":
    main()
