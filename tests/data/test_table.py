import pytest
from samples import write_picture

from graphattn.data import open_dataset
from graphattn.errors import InputError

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
        ('id,label,path\n1, "chat é","img/a 1.png"\n2,dog,img/b.JPG', "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, text, encoding):
    write_picture(tmp_path / "img" / "a 1.png")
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


def test_labels_that_differ_in_case_are_pointed_out(tmp_path):
    assert "'Dog', 'dog' differ only in case" in read(tmp_path, CLEAN + "c.png,Dog\n").notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("path,label\n", "lists no images"),
        ("photo,animal\na.png,cat\n", "needs a header.*photo,animal"),
        ("file,image,label\na.png,b.png,cat\n", "'file', 'image' could each be the path"),
        (CLEAN + "c.png,\n", "line 4 has no label"),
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
