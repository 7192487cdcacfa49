import json

import pytest

from tercel.core.errors import TercelError
from tercel.text.prompt_file import PromptRecord, read_entries, read_prompts

HELLO = [{"role": "user", "content": "Héllo\u2028there"}]
RECORDS = [
    {"messages": HELLO, "prompt": None, "id": 7},
    {"turns": ["Héllo\u2028there", "And then?"], "category": "chat"},
    {"prompt": "Once"},
    {"text": " upon", "category": 3},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
BATCH_LINE = json.dumps(
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": HELLO}}
)


def read(tmp_path, data, name="prompts.jsonl"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + " \r\n",
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
)
@pytest.mark.parametrize("name", ["prompts.jsonl", "prompts.txt"])
def test_json_as_people_save_it(tmp_path, data, name):
    assert [(p.messages, p.prompt, p.category, p.fields) for p in read(tmp_path, data, name)] == [
        (HELLO, None, "default", {"prompt": None, "id": 7}),
        (HELLO, None, "chat", {}),
        (None, "Once", "default", {}),
        (None, " upon", "3", {}),
    ]


def test_messages_are_read_as_the_server_reads_them(tmp_path):
    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    (prompt,) = read(tmp_path, json.dumps({"messages": [{"role": "developer", "content": parts}]}))
    assert prompt.messages == [{"role": "system", "content": "Be brief.\nBe kind."}]


def test_an_openai_batch_gives_the_prompts_of_its_bodies(tmp_path):
    assert read(tmp_path, "\n" + BATCH_LINE) == [PromptRecord(HELLO, line=2)]


def test_a_record_that_has_a_body_is_still_a_record(tmp_path):
    (tmp_path / "mail.jsonl").write_text(json.dumps(json.loads(BATCH_LINE) | {"prompt": "Once"}))
    records, lines = read_entries(tmp_path / "mail.jsonl")
    assert (records, lines) == ([PromptRecord(prompt="Once", fields=json.loads(BATCH_LINE), line=1)], [])


def test_a_table_is_not_taken_for_plain_lines(tmp_path):
    with pytest.raises(TercelError, match="is a table"):
        read(tmp_path, 'id,prompt\n1,"Hi, you"\n', "prompts.CSV")


def test_json_after_a_first_line_of_text_gets_a_warning(tmp_path, caplog):
    assert len(read(tmp_path, "# My prompts\n" + LINES[2], "prompts.txt")) == 2
    assert "is read as plain lines" in caplog.text


def test_plain_lines_are_user_messages(tmp_path):
    prompts = read(tmp_path, "\ufeff[1] Why?\r\n\r\nHéllo\u2028there \r\n", "prompts.txt")
    assert prompts == [PromptRecord([{"role": "user", "content": "[1] Why?"}], line=1), PromptRecord(HELLO, line=3)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("\n \n", "has no prompts"),
        (LINES[0].encode("utf-16"), "save it as UTF-8"),
        (LINES[2].encode("utf-16-le"), "save it as UTF-8"),
        (LINES[2] + '\n\n{"prompt": "cut', "line 3, column 12 is not valid JSON"),
        (LINES[2] + '\n{"question": "Why?"}', "line 2 must be an object with one of the keys"),
        ('[{"prompt": "a"}, {"prompt": 5}]', "item 2: `prompt` must be a string"),
        (f"{BATCH_LINE}\n{BATCH_LINE}", "line 2 has the custom_id of line 1, 'a'"),
        (f"{BATCH_LINE}\n{LINES[0]}", "line 2: one file cannot have both"),
        (BATCH_LINE.replace("custom_id", "id"), "line 1 must have .* `custom_id`"),
        (BATCH_LINE.replace("POST", "GET"), "`method` must be POST"),
        ('{"messages": ["hi"]}', "each with a role"),
        ('{"messages": [{"role": "human", "content": "Hi"}]}', r"line 1: messages\[0\].role must be one of"),
        ('{"messages": [{"role": "user", "text": "Hi"}]}', r"messages\[0\].content is required"),
    ],
)
def test_errors_name_the_cause(tmp_path, data, cause):
    with pytest.raises(TercelError, match=cause):
        read(tmp_path, data)
