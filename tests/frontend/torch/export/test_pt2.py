"""Reading .pt2 files, and the note on training mode."""

import io
import re
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from systems import WINDOWS
from torch import nn
from torch.export.pt2_archive import _package

import rushlight
from rushlight import InputError
from rushlight.frontend.torch.export.training import TrainingModeWarning, warn_if_training


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(nn.Linear(2, 2), (torch.ones(2),))


@pytest.fixture(scope="module")
def content(exported):
    torch.export.save(exported, buffer := io.BytesIO())
    return buffer.getvalue()


def rewritten(content, path, change=lambda name, data: data, extra=()):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
        for member in extra:
            new.writestr(f"{name.partition('/')[0]}/{member}", b"")
    return path


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_another_kind_of_file_is_named_with_the_way_to_make_a_pt2(content, tmp_path):
    model = nn.Linear(2, 2)
    state = model.state_dict()
    makers = [
        ("state dict", lambda x: torch.save(state, x)),
        ("state dict", lambda x: torch.save(state, x, _use_new_zipfile_serialization=False)),
        ("TorchScript", lambda x: torch.jit.save(torch.jit.trace(model, torch.ones(2)), x)),
        ("safetensors", lambda x: safetensors.torch.save_file(state, x)),
        ("executable", lambda x: rushlight.export(model, (torch.ones(2),)).compile().save(x)),
        ("NumPy", lambda x: (np.savez(file := x.open("wb"), np.ones(2)), file.close())),
        ("folder", lambda x: x.mkdir()),
        ("empty", lambda x: x.touch()),
        ("LFS", lambda x: x.write_text("version https://git-lfs.github.com/spec/v1\n")),
        ("cut short", lambda x: x.write_bytes(content[:-99])),
    ]
    for k, (kind, make) in enumerate(makers):
        make(path := tmp_path / str(k))
        with pytest.raises(InputError, match=rf"not a .pt2 file.*{kind}.*torch\.export\.save"):
            rushlight.export(path)


def test_an_aotinductor_package_is_refused_before_anything_is_loaded(
    content, tmp_path, monkeypatch
):
    path = rewritten(content, tmp_path / "a.pt2", extra=["data/aotinductor/model/a.so"])
    monkeypatch.setattr(torch.export, "load", lambda *_: pytest.fail("it was loaded"))
    for take in (rushlight.export, rushlight.verify, rushlight.explain):
        with pytest.raises(InputError, match=r"AOTInductor.*torch\.export\.save"):
            take(path)


@pytest.mark.parametrize("names", [("model", "decoder"), ("encoder", "decoder"), ("encoder",)])
def test_programs_with_names_are_listed(exported, tmp_path, names):
    path = str(tmp_path / "a.pt2")
    _package.package_pt2(path, exported_programs=dict.fromkeys(names, exported))
    with pytest.raises(InputError, match="Save each to a file of its own") as refusal:
        rushlight.export(path)
    assert all(name in str(refusal.value).partition(")")[0] for name in names)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"builtins.dict", b"some.outputs.Pair", "some.outputs.Pair.*--import some.outputs\\)"),
        (b"builtins.dict", b"__main__.Pair", "the module that registers it"),
        (b"aten.linear", b"mine.absent", "needs the op mine.absent.*--import"),
        (b'"major": ', b'"major": 9', "cannot be loaded by PyTorch.*schema version"),
    ],
)
def test_a_file_that_fails_to_load_keeps_its_cause(content, tmp_path, old, new, message):
    def change(name, data):
        return data.replace(old, new) if name.endswith("model.json") else data

    with pytest.raises(InputError, match=message):
        rushlight.export(rewritten(content, tmp_path / "a.pt2", change))


def test_damaged_weights_are_refused_and_a_file_without_crcs_loads(exported, content, tmp_path):
    weight = exported.state_dict["weight"].detach().numpy().tobytes()
    (path := tmp_path / "a.pt2").write_bytes(content.replace(weight, b"\xff" * len(weight)))
    with pytest.raises(InputError, match=r"damaged.*weight"):
        rushlight.export(path)
    path.write_bytes(re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", rb"\1\0\0\0\0", content))
    with zipfile.ZipFile(path) as archive:
        assert not any(x.CRC for x in archive.infolist())
    x = torch.randn(2)
    torch.testing.assert_close(rushlight.export(path).compile()(x), exported.module()(x))


def test_no_output_replaces_the_source(content, tmp_path):
    (source := tmp_path / "a.pt2").write_bytes(content)
    # Few of Windows' users may make symbolic links.
    (Path.hardlink_to if WINDOWS else Path.symlink_to)(tmp_path / "soft", source)
    (tmp_path / "hard").hardlink_to(source)
    program = rushlight.export(source).specialize(torch.ones(2))
    savers = program.save_object, program.compile().save, lambda x: program.save_mlir(x, "tosa")
    for save in savers:
        for name in ("a.pt2", "soft", "hard"):
            with pytest.raises(InputError, match=r"exported program.*another name"):
                save(tmp_path / name)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [content] * 3


class Attention(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training)


class Noisy(nn.Module):
    def forward(self, x):
        return x * torch.empty(2, 1, 1).bernoulli_(0.8) if self.training else x + 1


class StochasticDepth(Noisy):
    pass


class Averaging(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.mean = update, nn.Buffer(torch.zeros(4))

    def forward(self, x):
        if self.training:
            with torch.no_grad():
                self.update(self, x.mean((0, 1)))
        return (x - self.mean).relu_()


def notes(model, decomposed=False, source=None):
    program = torch.export.export(model, (torch.randn(2, 4, 4),))
    with warnings.catch_warnings(record=True) as caught:
        warn_if_training(source, program.run_decompositions() if decomposed else program)
    return [str(x.message) for x in caught if x.category is TrainingModeWarning]


@pytest.mark.parametrize(
    ("model", "effect"),
    [
        (nn.Dropout(), "dropout"),
        (nn.Dropout1d(inplace=True), "dropout"),
        (nn.AlphaDropout(), "dropout"),
        (nn.GRU(4, 4, 2, dropout=0.5), "dropout"),
        (Attention(), "dropout"),
        (nn.BatchNorm1d(4), "statistics"),
        (nn.InstanceNorm1d(4, track_running_stats=True), "statistics"),
        (nn.RReLU(), "RReLU"),
        (StochasticDepth(), "dropout"),
        (nn.Dropout(0), None),
        (nn.GRU(4, 4, 2), None),
        (nn.BatchNorm1d(4, track_running_stats=False), None),
        (nn.InstanceNorm1d(4), None),
        (nn.Linear(4, 4), None),
    ],
)
def test_training_mode_is_noted_only_where_it_matters(model, effect):
    assert [effect in x for x in notes(model.train())] == [True] * bool(effect)
    assert notes(model, source=model) == notes(model)
    assert not notes(model.eval())


@pytest.mark.parametrize(
    "model", [nn.Dropout1d(), nn.AlphaDropout(), nn.RReLU(), StochasticDepth()]
)
def test_training_mode_is_noted_in_a_decomposed_program(model):
    assert len(notes(model.train(), decomposed=True)) == 1
    assert not notes(model.eval(), decomposed=True)


@pytest.mark.parametrize(
    ("model", "effect"),
    [
        (Noisy(), "random numbers"),
        (Averaging(lambda m, x: m.mean[1:].add_(x[1:])), "its buffers"),
        (Averaging(lambda m, x: setattr(m, "mean", m.mean + x)), "its buffers"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), "its buffers"),
        (Averaging(lambda m, x: x.add_(m.mean)), None),
    ],
)
def test_a_module_in_training_mode_is_noted_for_any_randomness_or_update(model, effect):
    assert [effect in x for x in notes(model, source=model)] == [True] * bool(effect)
    assert not notes(model) and not notes(model.eval(), source=model)


def test_the_note_is_one_warning_at_the_users_line():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4), nn.Dropout())
    with pytest.warns(TrainingModeWarning, match=r"dropout and .*model\.eval\(\)") as caught:
        rushlight.export(model, (torch.randn(2, 4),))
    assert [x.filename for x in caught if x.category is TrainingModeWarning] == [__file__]
    assert "dropout and" in notes(model, decomposed=True)[0]
    assert not notes(model.eval(), decomposed=True)
