import pytest
from samples import write_picture

from graphattn.errors import InputError
from graphattn.vision.data import open_dataset

CLEAN = "path,label\nimg/a 1.png,chat é\nimg/b.JPG,dog\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    return open_dataset(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("sep=;\n" + CLEAN.replace(",", ";"), "utf-8"),
        (CLEAN.replace("path,label", "File Name, CLASS "), "utf-8"),
        (CLEAN.replace("/", "\\"), "utf-8"),
        (CLEAN.replace("\n", ",,\n\n,,,\n"), "utf-8"),
        ("My pets, 2024\n\n" + CLEAN, "utf-8"),
        (CLEAN.removeprefix("path,label\n"), "utf-8"),
        (CLEAN.replace("chat é", "chat\xa0é "), "utf-8"),
        (CLEAN + CLEAN, "utf-8"),
        (CLEAN.replace("path,label", "sep=").replace("\n", ",\n"), "utf-8"),
        (CLEAN.replace("path", "img_path"), "utf-8"),
        (CLEAN.replace("path,label", "image_id,breed"), "utf-8"),
        ("id,label\na 1,chat é\nb,dog\n", "utf-8"),
        (CLEAN.replace("img/", ""), "utf-8"),
        ("path;label;size, in px\nimg/a 1.png;chat é;3\nimg/b.JPG;dog\n", "utf-8"),
        ("path,label,Bob's;'note'\nimg/a 1.png,chat é\nimg/b.JPG,dog\n", "utf-8"),
        ("Image and label list\n" + CLEAN.replace(",", "|"), "utf-8"),
        ("image,chat é,dog\nimg/a 1.png,1.0,0.0\nimg/b.JPG,0,1\n", "utf-8"),
        ('id,label,path\n1, "chat é","img/a 1.png"\n2,dog,img/b.JPG', "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, text, encoding):
    write_picture(tmp_path / "img" / "a 1.png")
    write_picture(tmp_path / "img" / "b.JPG")
    dataset = read(tmp_path, text, encoding)
    images = dataset.splits["train"]
    assert dataset.classes == ("chat é", "dog")
    assert images.items.tolist() == [b"img/a 1.png", b"img/b.JPG"]
    assert images.labels.tolist() == [0, 1]
    assert images.open(0).size == (16, 12)


def test_a_split_column_and_numbered_classes(tmp_path):
    dataset = read(tmp_path, "path,label,split\na.png,10,Train\nb.png,9,train\nc.png,10,valid\n")
    assert dataset.classes == ("9", "10")
    labels = {split: images.labels.tolist() for split, images in dataset.splits.items()}
    assert labels == {"train": [1, 0], "val": [1]}


def listing(dataset):
    return {
        split: dict(zip(map(bytes.decode, images.items), images.labels.tolist(), strict=True))
        for split, images in dataset.splits.items()
    }


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [
        ("partition", "train", "test"),
        ("Usage", "Training", "PublicTest"),
        ("is_train", "1", "0"),
        ("isTest", "False", "True"),
    ],
)
def test_a_split_column_is_found_under_any_name(tmp_path, column, train, test):
    dataset = read(tmp_path, f"path,label,{column}\na.png,x,{train}\nb.png,y,{test}\n")
    assert listing(dataset) == {"train": {"a.png": 0}, "test": {"b.png": 1}}


def test_numbers_have_one_spelling_and_what_is_left_out_is_noted(tmp_path):
    rows = "a.png,1,train,9\nb.png,1.0,train\nc.png,NA,train\nd.png,2.0e+00,train\ne.png,,test\n"
    dataset = read(tmp_path, f"Pets\npath,label,split,age\n{rows}a.png,1,train\n")
    assert dataset.classes == ("1", "2")
    assert listing(dataset) == {"train": {"a.png": 0, "b.png": 0, "d.png": 1}}
    for note in ("line 1 of", "columns 'age'", "without a label: lines 5, 7", "before: line 8"):
        assert note in " ".join(dataset.notes)


@pytest.mark.parametrize(
    "classes", [("EU", "NA"), ("None", "rock"), ("1.1", "1.10"), ("1", "1.000"), ("+", "-")]
)
def test_classes_that_only_look_missing_or_equal_are_kept(tmp_path, classes):
    assert read(tmp_path, "a.png,{}\nb.png,{}\n".format(*classes)).classes == classes


@pytest.mark.parametrize("header", ["", "path label\n"])
def test_a_list_with_spaces(tmp_path, header):
    dataset = read(tmp_path, f"{header}my cat.png 0\nb.png  1 \n")
    assert listing(dataset) == {"train": {"my cat.png": 0, "b.png": 1}}


def test_ids_are_taken_from_the_folder_of_their_split(tmp_path):
    for name in ("train/1.png", "test/1.png", "train/2.jpg", "test/3.png"):
        write_picture(tmp_path / name)
    dataset = read(tmp_path, "id,label\n1,cat\n2.0,dog\n3,ferret\n")
    assert listing(dataset) == {"train": {"train/1.png": 0, "train/2.jpg": 1}}
    assert "Found 2 of the 3 images in 'train'." in dataset.notes
    assert "1 row without an image: line 4" in dataset.notes[-1]
    assert dataset.classes == ("cat", "dog")
    write_picture(tmp_path / "train" / "2.png")
    with pytest.raises(InputError, match="could be"):
        open_dataset(tmp_path / "list.csv")


def test_text_in_another_encoding_is_refused_by_line(tmp_path):
    with pytest.raises(InputError, match=r"line 2.*save it as UTF-8"):
        read(tmp_path, CLEAN, "cp1252")


def test_labels_that_differ_in_case_are_pointed_out(tmp_path):
    assert "'Dog', 'dog' differ only in case" in read(tmp_path, CLEAN + "c.png,Dog\n").notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("path,label\n", "lists no images"),
        ("photo,animal\na.png,cat\n", "needs a header.*photo,animal"),
        ("file,image,label\na.png,b.png,cat\n", "'file', 'image' could each be the path"),
        (CLEAN + ",cat\n", "line 4 has no path"),
        ("path,label\na.png,\n", "gives no image a label"),
        ("path,label,partition\na.png,cat,0\n", "line 2.*'0'"),
        (
            "path,label,a,b\nc.png,x,train,test\nd.png,y,val,val\n",
            "'a', 'b' could each be the split",
        ),
        ("path,cat,dog\na.png,1,1\n", "line 2 marks 'cat', 'dog'"),
        ("path,width,height\na.png,10,20\n", "needs a header.*'width'"),
        ("a.png 0\nb.png 0 1\n", "line 2 has more than 2 fields"),
        ("id,label\n7,cat\n", "line 2: '7'.*not the id"),
        (CLEAN + "c.png,cat, tabby\n", "line 4 has more than 2 fields"),
        (CLEAN + "Total,2\n", "line 4: 'Total'"),
        (CLEAN + "img/b.JPG,cat\n", "line 4.*another label.*line 3"),
        (CLEAN + 'c.png,"cat\nd.png,dog\n', "line 4.*quote"),
        ("path,label,split\na.png,cat,holdout\n", "line 2.*'holdout'"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
