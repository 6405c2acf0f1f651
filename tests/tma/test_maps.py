import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histomsi.errors import InputError
from histomsi.slides.tma.map_cells import Entry, read_cells
from histomsi.slides.tma.map_files import read_maps
from histomsi.slides.tma.orientation import Orientation, possible_orientations
from histomsi.slides.tma.pairing import Scans, instructions_for

IDS = [["", "007", "7"], ["P2", "P2", ""], ["P3", "", "Ü4"]]
PLAIN = ",007,7\nP2,P2,\nP3,,Ü4\n"
LISTED = "row,column,patient\n1,2,007\n1,3,7\n2,1,P2\n2,2,P2\n3,1,P3\n3,3,Ü4\n"


def read(tmp_path, text, name="map.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    (only,) = read_maps(tmp_path / name)
    return only.sheet


def ids_of(sheet):
    return [[entry.patient if entry else "" for entry in row] for row in sheet.entries]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t").replace("\t\n", "\n"),
        PLAIN.replace("\n", "\r\r\n"),
        "-, 007 ,7\nP2,P2,empty\nP3,N/A,Ü4\n",
        ",,,\n,,007,7\n,P2,P2,\n,P3,,Ü4\n,,,\n",
        f"TMA 12,,\nCut on 3 May by AB,,\n\n{PLAIN}\nNote: recut,,\n",
        f"Colon\n{PLAIN}",
        ",1,2,3\nA,,007,7\nB,P2,P2,\nC,P3,,Ü4\n",
        ",A,B,C\n1,,007,7\n2,P2,P2,\n3,P3,,Ü4\n",
        ",0,1,2\n0,,007,7\n1,P2,P2,\n2,P3,,Ü4\n",
        "Colon,,,\nrow,col 1,col 2,col 3\nrow 1,,007,7\nrow 2,P2,P2,\nrow 3,P3,,Ü4\n",
        f"A,B,C\n{PLAIN}",
        "A,,007,7\nB,P2,P2,\nC,P3,,Ü4\n",
        "Colon\n,1,2,3\nA,,007,7.0\nB,P2,P2,\nC,P3,,Ü4\nrecut\n",
        LISTED,
        LISTED.replace("\n1,", "\n1.0,"),
        "Study map\n\nCase ID;Col;Row;Stain\n007;2;A;HE\n7;3;A;HE\nP2;1;B;HE\nP2;2;B;HE\nP3;1;C;HE\nÜ4;3;C;HE\n",
        "core,patient\nC03,Ü4\nA2,007\nA-3,7\nb1,P2\nB 2,P2\nC1,P3\nA1,\n",
        "row,column,patient\n0,1,007\n0,2,7\n1,0,P2\n1,1,P2\n2,0,P3\n2,2,Ü4\n",
    ],
)
def test_one_map_in_many_forms(tmp_path, text):
    assert ids_of(read(tmp_path, text)) == IDS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "windows-1252"])
def test_encodings(tmp_path, encoding):
    assert ids_of(read(tmp_path, PLAIN, "map.qpmap", encoding)) == IDS


@given(
    st.integers(2, 6), st.integers(2, 6), st.integers(1, 3), st.booleans(), st.booleans(), st.sampled_from(["", "C"])
)
def test_patients_numbered_from_one_are_no_labels(tmp_path_factory, rows, columns, copies, down, blank, prefix):
    def number(row, column):
        return (column * rows + row if down else row * columns + column) // copies + 1 - blank * (copies == 1)

    ids = [[f"{prefix}{number(row, column)}" for column in range(columns)] for row in range(rows)]
    ids[0][0] = "" if blank else ids[0][0]
    assert ids_of(read(tmp_path_factory.mktemp("map"), "\n".join(map(",".join, ids)))) == ids


@pytest.mark.parametrize("text", ["1,2,3\n41,42,43\n44,45,46\n", "1,41,42\n2,43,44\n3,45,46\n"])
def test_numbers_that_could_be_labels_or_patients_are_refused(tmp_path, text):
    with pytest.raises(InputError, match="could be labels or patients"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "NA,TMA-1,TMA-2\nTMA-3,TMA-4,TMA-5\nTMA-6,,\n",
        "0,TMA-1,TMA-2\nTMA-3,TMA-4,TMA-5\nTMA-6,0,0\n",
        ",7,8,9\nF,,TMA-1,TMA-2\nG,TMA-3,TMA-4,TMA-5\nH,TMA-6,,\n",
        ",1,2,3,\nA,,TMA-1,TMA-2,A\nB,TMA-3,TMA-4,TMA-5,B\nC,TMA-6,,,C\n",
    ],
)
def test_fillers_other_labels_and_a_last_row_of_one_core(tmp_path, text):
    assert ids_of(read(tmp_path, text)) == [["", "TMA-1", "TMA-2"], ["TMA-3", "TMA-4", "TMA-5"], ["TMA-6", "", ""]]


def test_blank_rows_and_labels_are_kept(tmp_path):
    sheet = read(tmp_path, ",3,2,1\nA,P1,P2,P3\n,,,\nB,P4,P5,P6\n")
    assert ids_of(sheet) == [["P1", "P2", "P3"], ["", "", ""], ["P4", "P5", "P6"]]
    assert sheet.by_name["B-1"].patient == "P6"


def test_kinds_of_core():
    normal, control = Entry("normal", "12"), Entry("control")
    expected = {
        **dict.fromkeys(["12 (normal)", "12 [N]", "12_normal", "Normal: 12", "12N", "12-N"], normal),
        **dict.fromkeys(["Control", "ctrl2", "CTRL-001", "liver", "Tonsil 2", "MSI control", "cell line"], control),
        **dict.fromkeys(["12", "12-T", "12 (tumour)", "12T2"], Entry("tumour", "12")),
        **dict.fromkeys(["normal", "Normal mucosa"], Entry("normal")),
        **{name: Entry("tumour", name) for name in ["N12", "LUNG-0042", "TCGA-AA-3837", "B12 (2019)", "NAT-12345"]},
        "?": Entry("unknown"),
        "x": None,
    }
    assert read_cells(expected) == expected
    assert read_cells(["H17N", "H18T"]) == {"H17N": Entry("tumour", "H17N"), "H18T": Entry("tumour", "H18T")}


def test_a_column_of_kinds(tmp_path):
    sheet = read(tmp_path, "row,col,patient,Tissue type\n1,1,P1,Tumor\n1,2,P1,non-tumour\n2,1,,liver\n2,2,P2,\n")
    assert sheet.flat == [Entry("tumour", "P1"), Entry("normal", "P1"), Entry("control"), Entry("tumour", "P2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("-,-\n-,-\n", "has no cores"),
        (LISTED + "1,2,P9\n", "line 8 gives the core '1, 2' a second time"),
        (LISTED + "1.5,2,P9\n", "line 8: '1.5, 2' is no place"),
        (LISTED + "D,2,P9\n", "mixes letters and numbers"),
        (LISTED + "900,2,P9\n", "spans 900 rows"),
        (LISTED.replace("patient", "who"), "no column of patients"),
        ("row,column,patient,type\n1,1,P1,polyp\n", "the kind of core is 'polyp'"),
        ("P1,p1\nP2,P3\n", "differ only in case"),
        ("patient,msi\nP1,1\nP2,0\n", "row and column"),
    ],
)
def test_faulty_maps(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_spellings_of_a_corner():
    for spelling in ["bottom-left", "bottom_left", "BL", "Lower Left", "bottomleft", "left-bottom", "SW", "ll"]:
        assert possible_orientations(spelling, False) == (Orientation("bottom-left", False),)
    assert possible_orientations("TR,flip", False) == (Orientation("top-right", True),)
    with pytest.raises(InputError, match="--origin takes"):
        possible_orientations("left", False)


def test_maps_are_paired_with_scans_by_name(tmp_path):
    scans = Scans({name: tmp_path / f"{name}.svs" for name in ("TMA 1", "TMA 2", "resection")})

    def paired(maps, origin=None):
        found = instructions_for(scans, maps, None, origin, False)
        return {name: own.sheet.flat[0].patient for name, own in found.items()}, found

    book = openpyxl.Workbook()
    book.active.append(["Made in May"])
    (tmp_path / "maps").mkdir()
    for number in (2, 1):
        sheet = book.create_sheet(f"tma{number}")
        sheet.append([number * 100, 17.0])
        sheet.append([18, 19])
        (tmp_path / "maps" / f"tma_{number}_map.csv").write_text(f"{number}00,17\n18,19\n")
    book.save(tmp_path / "book.xlsx")
    listed = pd.DataFrame({"TMA": ["TMA 2", "TMA 1.svs", "TMA 3"], "row": 1, "column": 1, "patient": [200, 100, 300]})
    named = [f"TMA 2={tmp_path / 'book.xlsx'}#tma2", tmp_path / "maps" / "tma_1_map.csv"]
    for maps in (tmp_path / "book.xlsx", tmp_path / "maps", listed, named):
        assert paired(maps)[0] == {"TMA 1": "100", "TMA 2": "200"}
    _, found = paired(listed, ["top-left", "tma2=top-right,flip"])
    assert [str(*own.orientations) for own in found.values()] == ["--origin top-left", "--origin top-right --flip"]

    (tmp_path / "layout.csv").write_text(PLAIN)
    with pytest.raises(InputError, match="named after none of the scans"):
        paired(tmp_path / "layout.csv")
    with pytest.raises(InputError, match="are for TMA 1"):
        paired([tmp_path / "maps", f"TMA 1={tmp_path / 'layout.csv'}"])
    with pytest.raises(InputError, match="names the scan 'TMA 9'"):
        paired(listed, "TMA 9=top-left")
