import pandas as pd
import pytest

from sb3_risk_envs import load_prices
from sb3_risk_envs.prices import cells

DATES = pd.DatetimeIndex(["2024-01-11", "2024-01-12", "2024-01-15"], name="date").as_unit("us")
TABLE = pd.DataFrame({"AAA": [10.5, 11.25, 10.75], "BBB": [1200.5, 1190.0, 1210.25]}, DATES)
CLEAN = TABLE.to_csv()


@pytest.fixture
def load(tmp_path):
    def load(text, **kwargs):
        (tmp_path / "prices.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_prices(tmp_path / "prices.csv", **kwargs)

    return load


SPELLINGS = [
    "%d/%m/%Y",
    "%m/%d/%y",
    "%d.%m.%Y",
    "%Y%m%d",
    "%Y/%m/%d",
    "%d-%b-%y",
    "%B %d, %Y",
    "%Y-%m-%dT00:00:00-05:00",
]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        TABLE.to_csv(sep="\t"),
        TABLE.to_csv(sep=";", decimal=","),
        TABLE.to_csv(decimal=","),
        TABLE.to_csv(float_format="${:,.2f}".format),
        TABLE.to_csv(index_label=""),
        TABLE[::-1].to_csv(),
        TABLE.reset_index()[["AAA", "date", "BBB"]].to_csv(index=False),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Closing prices; exported 2024-02-01, 10:00\n\n" + CLEAN.replace("\n", "\n,,\n") + "Source: a broker\n",
        "Prices from 2020-01-02 to 2020-01-06, exported 2024-01-05\n" + TABLE.to_csv(sep=";"),
        CLEAN.replace("date,AAA,BBB", "Price,Close,Close\nTicker,AAA,BBB\nDate,,"),
        CLEAN.lower().replace(",", " , ").replace("\n", ",\n"),
        *(TABLE.to_csv(date_format=spelling) for spelling in SPELLINGS),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, text):
    pd.testing.assert_frame_equal(load(text), TABLE)


def test_xlsx(tmp_path):
    with pd.ExcelWriter(tmp_path / "prices.xlsx") as writer:
        TABLE.to_excel(writer, sheet_name="one", startrow=2, startcol=1)
        (2 * TABLE).to_excel(writer, sheet_name="two")
    pd.testing.assert_frame_equal(load_prices(tmp_path / "prices.xlsx", sheet="one"), TABLE)
    with pytest.raises(ValueError, match="sheet="):
        load_prices(tmp_path / "prices.xlsx")


@pytest.mark.parametrize(
    ("text", "message", "settings", "expected"),
    [
        ("d,A\n01/02/2024,1\n02/02/2024,2", "Row 2, column D.*ambiguous.*dayfirst=", {"dayfirst": True}, [1, 2]),
        ("d;A\n2024-01-01;1,234\n2024-01-02;1,250", "Row 2, column A.*decimal=", {"decimal": ","}, [1.234, 1.25]),
        ("d;A\n2024-01-01;998\n2024-01-02;1.002", "Row 3, column A.*decimal=", {"decimal": ","}, [998, 1002]),
        ("d,A\n2024-01-01,1\n2024-01-01,2", "Row 3, column D.*row 2.*duplicates=", {"duplicates": "last"}, [2]),
        ("d,A\n2024-01-01,1\n2024-01-02,0", "Row 3, column A.*na_values=", {"na_values": [0], "missing": "drop"}, [1]),
        ("d,A\n2024-01-01,1\n2024-01-02,\n2024-01-03,3", "Row 3, column A.*gap", {"missing": "ffill"}, [1, 1, 3]),
        ("d,A,B\n2024-01-01,1,1\n2024-01-02,2", "Row 3, column B.*unequal.*missing=", {"missing": "ffill"}, [1]),
        ("d,A,B\n2024-01-01,1,x\n2024-01-02,2,y", "Row 2, column B.*columns=", {"columns": ["a"]}, [1, 2]),
        (
            "d,A\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n2024-06-03,4",
            "Row 5.*max_gap",
            {"max_gap_days": 200},
            [1, 2, 3, 4],
        ),
        ("d,A\n,USD\n2024-01-01,1", "Rows 1 and 2.*header_row=", {"header_row": 1}, [1]),
        ("d,A,Volume\n2024-01-01,1,7", "one asset.*columns=", {"columns": ["A"]}, [1]),
        ("d,A\n2024 day 001,1", "date_format=", {"date_format": "%Y day %j"}, [1]),
        ("é,A\n2024-01-01,1".encode("cp1252"), "encoding=", {"encoding": "cp1252"}, [1]),
        ("d,Open,High,Low,A\n2024-01-01,1,1,1,2", "one asset.*columns=", {"columns": ["A"]}, [2]),
    ],
)
def test_doubt_is_an_error_and_its_argument_settles_it(load, text, message, settings, expected):
    with pytest.raises(ValueError, match=message):
        load(text)
    assert load(text, **settings)["A"].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("2024-01-01,1\n2024-01-02,2", "no header"),
        ("d,A\n2024-0x-01,1\n2024-01-02,2", "Row 2, column D.*not a date"),
        ("d,A\n2024-13-01,1", "Row 2, column D.*not a date"),
        ("d,A\n13/01/2024,1\n01/14/2024,2", "Row 3, column D.*not a date"),
        ("d,A\n2024-01-01,1,5", "Row 2, column 3.*decimal"),
        ("d,A\nToday,9.5\n2024-01-01,1", "Rows 1 and 2"),
        ("d,A,a\n2024-01-01,1,5", "Two columns"),
    ],
)
def test_a_wrong_file_is_refused(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_size_limit(load, monkeypatch):
    monkeypatch.setattr(cells, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="limit"):
        load(CLEAN)
