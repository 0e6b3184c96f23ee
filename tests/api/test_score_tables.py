"""`rollbook stats` on files as programs and spreadsheets save them."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from support import real

CLEAN = "method,game,seed,score\nné,Ms Pac,0,1200.5\nné,Ms Pac,1,1400.25\nné,Pong,0,-0.5\nné,Pong,1,2\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "appended to on another system": CLEAN.replace("\n", "\r\n", 2),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": SEMICOLONS,
    "a line that names the separator": "sep=;\n" + SEMICOLONS,
    "points between thousands": SEMICOLONS.replace("1200", "1.200").replace("1400", "1.400"),
    "spaces between thousands": SEMICOLONS.replace("1200", "1\u202f200"),
    "commas between thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "quoted decimal commas": "\n".join('"' + line.replace(";", '","') + '"' for line in SEMICOLONS.splitlines()),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "a title": "Final scores; May, 2024\n\n" + CLEAN,
    "a padded title": "Score;;;\n;;;\n" + SEMICOLONS,
    "capitals": CLEAN.replace("method,game,seed,score", "Method,GAME,Seed,Score"),
    "spaces": CLEAN.replace(",", " , "),
    "a second job's header": CLEAN.replace("né,Pong,0", "method,game,seed,score\nné,Pong,0"),
    "a fence": f"```csv\n{CLEAN}```\n",
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "an index from pandas": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "a decomposed accent": CLEAN.replace("é", "e\u0301", 1),
    "a true minus and an exponent": CLEAN.replace("-0.5", "\u22125E-1"),
}


@pytest.fixture
def stats(cli, tmp_path):
    def run(text, flags="", fails=False, name="scores.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        result = cli(f"stats {name} --resamples 20 --format json {flags}", fails=fails)
        return result.err if fails else [list(row.values()) for row in json.loads(result.out)]

    return run


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_numbers(stats, form):
    assert [row[:4] for row in stats(SAVED[form], "--by method,game")] == [
        ["né", "Ms Pac", 2, 1300.375],
        ["né", "Pong", 2, 0.75],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method;score\na;1,200\na;900\n", "may be 1200 or 1.2. Pass --decimal"),
        ("method;score\na;1,5\na;2.5\n", "another decimal mark"),
        ("method,score\na,1,5\na,2\n", "'a,1,5' has more cells than the header"),
        ("method,score\na,1\na,#DIV/0!\n", "'#DIV/0!' for score, which is not a number"),
        ("method,score\na,1\n,2\n", "',2' has no method"),
        ("method,score\nPPO,1\nppo,2\n", "spelled both 'PPO' and 'ppo'"),
        ("method,score\na,1\na,2\nTotal,3\n", "a row of totals"),
        ("method,score\na,1\nscore,method\n2,a\n", "'method' for score"),
        ("method,score,Score\na,1,2\n", "2 columns named 'score'"),
        ("method,scores\na,1\n", "no column 'score'. Did you mean 'scores'"),
        ('method,score\na,1\n"a,2\na,3\n', "unclosed quote. It opens after row 2"),
        ('method,score\na,1\n"a,2\na,3\n"a,4\n', "unclosed quote"),
        ('Scores; final\nmethod,score\na,1\na,"2\na,3\n', "unclosed quote"),
        ("method,score\n", "no rows"),
        ("", "no rows"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(stats, text, message):
    assert message in stats(text, fails=True)


@pytest.mark.parametrize(("mark", "mean"), [(".", 1050), (",", 450.6)])
def test_the_decimal_mark_can_be_given(stats, mark, mean):
    assert stats("method;score\na;1,200\na;900\n", f"--decimal {mark}")[0][2] == mean


def test_an_empty_cell_is_reported_and_counted(cli, tmp_path):
    (tmp_path / "s.csv").write_text("method,score\na,1\na,\n")
    result = cli("stats s.csv --format csv")
    assert result.out.splitlines()[1].startswith("a,2,nan") and "1 of the 2 values for method 'a'" in result.err


def test_labels_that_only_look_like_numbers_stay_apart(stats):
    assert [row[0] for row in stats("method,score\n1.1,1\n1.10,2\n")] == ["1.1", "1.10"]
    text = f"method,seed,score\na,{2**64 - 1},1\na,{2**64 - 2},2\n"
    assert stats(text, "--unit seed")[0][1] == 2


def test_other_columns_can_choose_the_rows(stats):
    assert stats("method;lr;score\na;0,5;1\na;0,25;3\na;10;8\n", "--where lr<2")[0][1:3] == [2, 2]


def test_a_reference_as_a_spreadsheet_saves_it(stats, tmp_path):
    (tmp_path / "human.csv").write_text(
        "\ufeffBaselines;;\n\nGame;Random;Human\nPong;-0,25;3,75\nMs Pac;0,375;1300,375"
    )
    assert stats(CLEAN, "--task game --reference human.csv")[0][1:3] == ["mean", (1 + 0.25) / 2]
    (tmp_path / "human.csv").write_text("Pong,0,1\nMs Pac,0,1\n")
    assert "must have a header" in stats(CLEAN, "--task game --reference human.csv", fails=True)


def test_parquet_and_a_name_that_looks_like_a_pattern(cli, stats, tmp_path):
    for name, scores in (("s[1].parquet", [1, 2]), ("s1.parquet", [9, 9])):
        pyarrow.parquet.write_table(pa.table({"Method": ["a", "a"], "Score": scores}), tmp_path / name)
    assert json.loads(cli("stats s[1].parquet --format json").out)[0]["mean"] == 1.5
    assert "as Parquet" in stats(CLEAN, name="text.parquet", fails=True)
    assert "is a workbook" in stats(b"PK", name="book.xlsx", fails=True)
    assert "absent.csv: No such file" in cli("stats absent.csv", fails=True).err


def test_atari_100k_from_the_command_line(cli):
    scores, reference = real("atari100k/scores.csv"), real("atari100k/reference.csv")
    out = cli("stats --task game --resamples 10 --digits 6", scores, "--reference", reference).out
    assert ["SPR", "iqm", "0.336649"] in [line.split()[:3] for line in out.splitlines()]
