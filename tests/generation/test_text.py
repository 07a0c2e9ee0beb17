"""Streams of text, conversations, saved files and `rushlight chat`."""

import copy
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import generating
import pytest
import torch
import transformers
from click.testing import CliRunner
from systems import child_environment

import rushlight
from rushlight.errors import FormatError, InputError
from rushlight.generation.decoding import Decoding
from rushlight.tools.command import main

ASCII = {"suppress_tokens": [0, 1, 2, 95, 96], "max_new_tokens": 16}


def user(text):
    return {"role": "user", "content": text}


def expected_reply(model, tokenizer, messages, **settings):
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**given, **settings)[0, given["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture
def lengths_read(monkeypatch):
    seen, read = [], Decoding.read
    monkeypatch.setattr(
        Decoding, "read", lambda s, x, *r: seen.append(x.shape[1]) or read(s, x, *r)
    )
    return seen


def test_a_stream_is_transformers_reply_in_pieces(llama):
    model, tokenizer, generator = llama
    pieces = [*generator.stream("Café {{ 1 + 1 }}?", **ASCII)]
    assert len(pieces) > 10
    assert "".join(pieces) == expected_reply(model, tokenizer, [user("Café {{ 1 + 1 }}?")], **ASCII)
    stop = "".join(pieces[4:7])
    assert [*generator.stream("Café {{ 1 + 1 }}?", stop_strings=stop, **ASCII)] == pieces[:7]
    begun = {"stop_strings": "a:" + "".join(pieces[:2])}  # The template ends with that.
    assert [*generator.stream("Café {{ 1 + 1 }}?", **begun, **ASCII)] == pieces[:2]
    assert [*generator.stream("Café {{ 1 + 1 }}?", stop_strings="?;a:", **ASCII)] == pieces


def test_a_character_of_two_tokens_comes_whole(llama):
    others = [[x] for x in range(95)]
    settings = {"bad_words_ids": [*others, [95, 95], [96, 96]], "begin_suppress_tokens": [96]}
    assert [*llama[2].stream("a", max_new_tokens=6, min_new_tokens=6, **settings)] == ["é"] * 3


def test_a_conversation_reads_only_its_new_turn(llama, lengths_read):
    (model, tokenizer, generator), messages = llama, []
    for question in ("x" * 230, "And then?", "Why?"):  # The cache grows on the way.
        messages.append(user(question))
        reply = "".join(generator.stream(messages, **ASCII))
        assert reply == expected_reply(model, tokenizer, messages, **ASCII)
        messages.append({"role": "assistant", "content": reply})
    assert lengths_read[0] > 230 and max(lengths_read[1:]) < 35


def test_streams_may_be_interleaved_or_left(llama):
    model, tokenizer, generator = llama
    left = generator.stream("one more", **ASCII)
    next(left)
    del left
    pairs = [*zip(*(generator.stream(x, **ASCII) for x in ("one", "one two")), strict=False)]
    for question, pieces in zip(("one", "one two"), zip(*pairs, strict=True), strict=True):
        assert len(pieces) > 10
        assert expected_reply(model, tokenizer, [user(question)], **ASCII).startswith(
            "".join(pieces)
        )


def test_each_thread_holds_a_conversation(llama):
    model, tokenizer, generator = llama

    def converse(name):
        messages = []
        for turn in range(3):
            messages.append(user(f"{name} asks, for time {turn}"))
            messages.append(
                {"role": "assistant", "content": "".join(generator.stream(messages, **ASCII))}
            )
        return messages

    with ThreadPoolExecutor(4) as pool:
        for *messages, last in pool.map(converse, ["Ada", "Bo", "Cy", "Di"] * 2):
            assert last["content"] == expected_reply(model, tokenizer, messages, **ASCII)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "tool", "content": "x"}], "does not take these messages: there are no tools"),
        (["Hello"], "a list of messages such as"),
        ([], "a list of messages such as"),
        ("\ud800", "not valid text"),
        ("x" * 800, "max_length is 700"),
    ],
    ids=range(5),
)
def test_a_bad_prompt_is_refused_before_the_first_piece(llama, prompt, message):
    with pytest.raises(InputError, match=message):
        llama[2].stream(prompt)


def test_a_saved_file_chats_without_pytorch_on_threads_that_last(llama, tmp_path):
    model, tokenizer, generator = llama
    generator.save(path := tmp_path / "a model é.rush")
    code = f"""
import json, sys, rushlight, systems
others = len(systems.thread_ids())
chat, found = rushlight.load(sys.argv[1]), []
for letter in "ab":
    found += ["".join(chat.stream(letter * 400, **{ASCII})), systems.thread_ids()]
heavy = [x for x in ("torch", "transformers", "rushlight.pipeline") if x in sys.modules]
print(json.dumps([*found, others, heavy]))
"""
    environment = child_environment(OMP_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1")
    printed = subprocess.check_output([sys.executable, "-c", code, path], env=environment)
    _, before, reply, after, others, imported = json.loads(printed)
    assert reply == expected_reply(model, tokenizer, [user("b" * 400)], **ASCII)
    assert before == after and len(after) == others + 2 and not imported
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(FormatError, match="cut short"):
        rushlight.load(path)


def test_a_file_of_format_3_opens_and_can_be_saved_again(tmp_path):
    """It holds `generating.saved_example`."""
    path = Path(__file__).parents[1] / "saved" / "format-3" / "generator.rush"
    rushlight.load(path).save(tmp_path / "again.rush")
    got = "".join(rushlight.load(tmp_path / "again.rush").stream("Hello", **ASCII))
    model = generating.saved_example()
    assert got == expected_reply(model, generating.tokenizer(), [user("Hello")], **ASCII)


def test_the_command_chats(llama, tmp_path):
    model, tokenizer, generator = llama
    generator.save(path := tmp_path / "model.rush")
    command = [
        "chat",
        str(path),
        "--system",
        "Be brief.",
        "--max-new-tokens",
        "9",
        "--temperature",
        "0",
    ]
    done = CliRunner().invoke(main, [*command, "--json"], input="\ufeffHi\r\n\nAgain\n")
    *messages, last = json.loads(done.stdout)["messages"]
    assert [x["content"] for x in messages[:2]] == ["Be brief.", "Hi"] and len(messages) == 4
    assert last["content"] == expected_reply(model, tokenizer, messages, max_new_tokens=9)
    done = CliRunner().invoke(main, command, input="Hi\n")
    assert done.stdout == messages[2]["content"] + "\n" and "9 tokens" in done.stderr


def test_the_commands_tell_generators_from_executables(llama, tmp_path):
    llama[2].save(chat := tmp_path / "chat.rush")
    rushlight.export(torch.sin, (torch.ones(2),)).compile().save(run := tmp_path / "run.rush")
    for arguments, message in {
        ("run", chat): "use `rushlight chat`",
        ("chat", run): "use `rushlight run`",
        ("chat", tmp_path / "absent.rush"): "cannot read",
        ("chat", tmp_path): "cannot load the model",
    }.items():
        done = CliRunner().invoke(main, [*map(str, arguments)])
        assert done.exit_code == 1 and message in done.stderr


def test_a_pipeline_takes_the_generators_generate(llama):
    model, tokenizer, generator = llama
    pipe = transformers.pipeline("text-generation", copy.deepcopy(model), tokenizer=tokenizer)
    expected = pipe([user("Hello")], do_sample=False, max_new_tokens=9)
    pipe.model.generate, pipe.model.forward = generator.generate, None
    assert pipe([user("Hello")], do_sample=False, max_new_tokens=9) == expected
