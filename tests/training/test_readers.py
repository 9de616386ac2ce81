"""A file as people save it gives the clean file's rows, or an error that names the cause."""

import pytest

from benchmarks.harness.arguments import InputError
from benchmarks.training import readers, texts

CSV = 'text,label,gt\n"Café, ""au"" lait",0,1\nNA,1,1\n007,0,0\n'
ROWS = [('Café, "au" lait', "0", "1"), ("NA", "1", "1"), ("007", "0", "0")]
JSON_LINES = '{"question": "Café?", "answer": "007"}\n{"question": "2 + 2", "answer": 4}\n'


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def separated(separator):
    return CSV.replace(",", separator).replace(f"é{separator}", "é,")


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace(",0,", ",0 ,"),
        CSV.replace(",0,", ",0.0,"),
        CSV.replace("gt", "GT"),
        CSV.replace("gt", " gt"),
        CSV.replace("text,label", "Text,Label"),
        separated(";"),
        separated("\t").encode("utf-16"),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        "\n" + CSV,
        CSV + ",,\n",
        CSV.replace("\nNA", "\n\nNA"),
        CSV.replace("\n", ",,\n"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    assert texts.read(saved(tmp_path, "train.csv", content)) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("NA", '"NA'), "unclosed quote"),
        (CSV.replace("NA", '"NA').replace("007", '"007"'), "unclosed quote"),
        (CSV.replace("NA", "N,A"), "in line 3, saw 4"),
        ("text,label\na, b,1\nc, d,2\n", "a separator outside quotes"),
        (CSV.replace("NA,1,1", "NA,1"), "row 2 of .* has no gt"),
        ('text\tlabel\na\t0\n"I loved it\t1\nb\t0\nsize 27"\t0\n', "row 2 of .* opens a quote"),
        ("text,label,note\na,0,\n,,b\n", "row 2 of .* has no text"),
        (CSV.replace("text", "words"), "needs the columns text and label"),
        (CSV.replace("gt", "Label"), "once each"),
        (CSV.encode("cp1252"), "save it as UTF-8"),
        (b"PK\3\4\0\0", "not Unicode text"),
        ("text,label\n", "has no rows"),
        ("", "is empty"),
    ],
)
def test_a_bad_table_is_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        texts.read(saved(tmp_path, "train.csv", content))


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("text", ["long " * 40_000 + "text", "two,\nlines"], ids=["long", "lines"])
def test_a_text_is_read_whole(tmp_path, separator, text):
    path = saved(tmp_path, "train.csv", f'text{separator}label\n"{text}"{separator}1\n')
    assert texts.read(path) == [(text, "1", "1")]


def test_a_number_in_json_lines_stays_as_it_is_written(tmp_path):
    answers = ["18", "2.5", "2.50", "12345678901234567890123"]
    lines = [f'{{"question": "How\u2028many?", "answer": {answer}}}' for answer in answers]
    saved(tmp_path, "train.jsonl", "\n".join(lines))
    assert readers.problems(tmp_path, "train") == [("How\u2028many?", x) for x in answers]


@pytest.mark.parametrize(
    "content", [JSON_LINES + "\n", JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")]
)
def test_json_lines_as_people_save_them(tmp_path, content):
    saved(tmp_path, "train.jsonl", content)
    assert readers.problems(tmp_path, "train") == [("Café?", "007"), ("2 + 2", "4")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSON_LINES[:-3], "line 2 of .* is not JSON"),
        (JSON_LINES + "[1, 2]", "line 3 of .* is not a JSON object"),
        (JSON_LINES + '\n{"question": "Why?"}', "line 4 of .* has no answer"),
        (JSON_LINES + '{"question": "Why?", "answer": null}', "line 3 of .* has no answer"),
        (JSON_LINES + '{"prompt": "Why?", "response": "So"}', "line 3 of .* has no question"),
        (JSON_LINES + "{}", "line 3 of .* has no question"),
        (JSON_LINES.replace("4", '["4"]'), "the answer in line 2 of .* is not a text or a number"),
        (JSON_LINES.replace("4", "true"), "the answer in line 2"),
        ("\n", "has no rows"),
        ('{"text": "1 + 1"}', "needs the columns question and answer"),
    ],
)
def test_bad_json_lines_are_explained(tmp_path, content, message):
    saved(tmp_path, "train.jsonl", content)
    with pytest.raises(InputError, match=message):
        readers.problems(tmp_path, "train")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, line_end):
    path = saved(tmp_path, "mine.txt", f"café{line_end}noir".encode(encoding))
    assert readers.text(path) == "café\nnoir"
