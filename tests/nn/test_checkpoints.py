import copy
import io

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from sparse_compile import Sparse24Weight, densify_, sparsify_
from sparse_compile.nn.weight import load_weight
from sparse_compile.ops import pattern

pytestmark = pytest.mark.filterwarnings("ignore::sparse_compile.NotAcceleratedWarning")


def model():
    return nn.ModuleList([nn.Linear(70, 33), nn.MultiheadAttention(24, 4)])


def packed(**options):
    return sparsify_(model(), prune=True, **options)


def assert_same_weights(actual, expected):
    for one, other in zip(actual.parameters(), expected.parameters(), strict=True):
        assert type(one) is type(other)
        assert torch.equal(one.to_dense().cpu(), other.to_dense().cpu())


def through_torch(source, target, path):
    torch.save(source.state_dict(), path)
    assert not torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert b"sparse_compile" not in path.read_bytes()  # so reading it takes no import
    target.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))


def through_safetensors(source, target, path):
    save_file(source.state_dict(), path)
    target.load_state_dict(load_file(path), assign=False)


def through_safetensors_model(source, target, path):
    save_model(source, path)
    load_model(target, path)


def through_parameters(source, target, path):
    torch.save(source.state_dict(keep_vars=True), path)
    target.load_state_dict(torch.load(path, weights_only=True))


@pytest.mark.parametrize(
    "carry", [through_torch, through_safetensors, through_safetensors_model, through_parameters]
)
def test_a_checkpoint_restores_the_model_exactly(convert, carry, tmp_path):
    (source, _), (target, _) = convert(model()), convert(model())
    carry(source, target, tmp_path / "checkpoint")
    assert_same_weights(target, source)


def test_the_stored_form_is_the_same_on_every_device(convert):
    here, _ = convert(model())
    state = {key: tensor.cpu() for key, tensor in here.state_dict().items()}
    expected = copy.deepcopy(here).cpu().state_dict()
    assert state.keys() == expected.keys()
    assert all(torch.equal(state[key].float(), expected[key].float()) for key in state)


def test_a_whole_model_is_pickled_with_its_hooks(convert):
    (source, _), file = convert(model()), io.BytesIO()
    torch.save(source, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_same_weights(loaded, source)
    loaded.load_state_dict(source.state_dict())
    assert loaded.state_dict().keys() == source.state_dict().keys()


def test_a_densified_model_owes_nothing_to_the_library():
    file = io.BytesIO()
    torch.save(densify_(copy.deepcopy(packed())), file)
    assert b"sparse_compile" not in file.getvalue()


@pytest.mark.parametrize("assign", [False, True])
def test_a_dense_checkpoint_loads_only_if_it_is_2_4(assign):
    source, target = packed(), packed()
    target.load_state_dict(densify_(copy.deepcopy(source)).state_dict(), assign=assign)
    assert_same_weights(target, source)
    with pytest.raises(RuntimeError, match=r"0\.weight: weight is not 2:4 \(row 0, columns 0-3"):
        target.load_state_dict(model().state_dict(), strict=False, assign=assign)
    assert isinstance(target[0].weight, Sparse24Weight)
    assert torch.equal(target[0].weight.to_dense(), source[0].weight.to_dense())


def test_a_dense_model_refuses_packed_weights():
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        model().load_state_dict(packed().state_dict(), strict=False)


@pytest.mark.parametrize(("saved", "wanted"), [(None, "int8"), ("fp8", None), ("int8", "fp8")])
def test_a_checkpoint_takes_the_precision_of_the_model(saved, wanted):
    source, target = packed(quantize=saved), packed(quantize=wanted)
    target.load_state_dict(source.state_dict())
    expected = source[0].weight.to_dense()
    assert target[0].weight.quantize == wanted
    assert (target[0].weight.to_dense() - expected).norm() <= (0.03 if wanted else 0) * expected.norm()


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("0.weight.positions", lambda t: t.fill_(0b0101), "not 2:4 .row 0, columns 0-3 have bad positions"),
        ("0.weight.positions", lambda t: t[1:], "are not those of a 2:4 weight with 70 columns"),
        ("0.weight.positions", None, r"0\.weight\.positions is missing"),
        ("0.weight.format", None, r"0\.weight\.format is missing"),
        ("0.weight.format", lambda t: torch.tensor([2, 70]), "stored in format 2; upgrade"),
        (
            "0.weight.format",
            lambda t: torch.tensor([1, 72]),
            r"shape is \(33, 72\), and the model's \(33, 70\)",
        ),
        ("0.weight.format", lambda t: t[:1], "format must hold a version and a number of columns"),
        ("0.weight.scale", None, "need one float32 scale for each row"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(key, spoil, message):
    state, target = packed(quantize="int8").state_dict(), packed(quantize="int8")
    before, tensor = target[0].weight.to_dense(), state.pop(key)
    with pytest.raises(RuntimeError, match=rf"0\.weight: .*{message}"):
        target.load_state_dict(state | ({key: spoil(tensor)} if spoil else {}))
    assert torch.equal(target[0].weight.to_dense(), before)


def test_stored_format_1_keeps_its_meaning():
    values, positions = torch.tensor([[[1.0, 2.0], [3.0, 0.0]]]), torch.tensor([[0b1101, 0b0100]]).byte()
    assert load_weight(1, values, positions, 5, False).to_dense().tolist() == [[0, 1, 0, 2, 3]]
    with pytest.raises(ValueError, match="stored in format 2; upgrade"):
        load_weight(2, values, positions, 5, False)

    layer = sparsify_(nn.Linear(5, 1, bias=False), prune=True, quantize="int8")
    parts = {"positions": positions, "format": torch.tensor([1, 5]), "scale": torch.tensor([0.5])}
    layer.load_state_dict(
        {"weight": values.char(), **{f"weight.{name}": part for name, part in parts.items()}}
    )
    assert layer.weight.to_dense().tolist() == [[0, 0.5, 0, 1, 1.5]]
    assert pattern.violation(layer.weight.to_dense()) is None
