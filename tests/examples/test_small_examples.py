"""The small examples, on tiny made-up data."""

import gzip

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

import ncd
from examples.fashion_mnist import __main__ as fashion
from examples.fashion_mnist.data import read_split

SENTENCE = """# text = Le chat du voisin dort
1\tLe\t_\tDET\t_\t_\t0\t_\t_\t_
2\tchat\t_\tNOUN\t_\tGender=Masc|Number=Sing\t0\t_\t_\t_
3-4\tdu\t_\t_\t_\t_\t_\t_\t_\t_
3\tde\t_\tADP\t_\t_\t0\t_\t_\t_
4\tle\t_\tDET\t_\t_\t0\t_\t_\t_
5\tvoisin\t_\tNOUN\t_\tNumber=Plur\t0\t_\t_\t_
5.1\tghost\t_\tVERB\t_\t_\t_\t_\t_\t_
6\tdort\t_\tVERB\t_\t_\t0\t_\t_\t_

"""


def write_idx(path, array):
    header = np.array([0x800 + array.ndim, *array.shape], ">u4")
    path.write_bytes(gzip.compress(header.tobytes() + array.astype("u1").tobytes()))


@pytest.mark.filterwarnings("ignore::ncd.NcdWarning")
def test_fashion_mnist(tmp_path, monkeypatch, capsys):
    matplotlib.use("Agg")
    labels = np.arange(100) % 10
    images = np.isin(labels, [5, 7, 9])[:, None, None] * np.full((28, 28), 255)
    for split in ("train", "t10k"):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte.gz", labels)
    assert torch.equal(read_split(tmp_path, "train").tensors[0][:, 0], torch.tensor(images) / 255)
    monkeypatch.setattr(fashion, "NOISE", (0.0, 0.4))
    fashion.main(tmp_path, tmp_path / "out", epochs=1, ablation_images=10)
    # Only footwear differs in these images.
    assert set(ncd.load(tmp_path / "out/dissection.ncd").detectors["concept"]) == {"footwear"}
    assert "untrained model" in capsys.readouterr().out
    with pytest.raises(ncd.NcdError, match="not an empty folder"):
        fashion.main(tmp_path, tmp_path / "out")
    write_idx(tmp_path / "t10k-images-idx3-ubyte.gz", labels)
    with pytest.raises(ncd.NcdError, match="t10k-images"):
        read_split(tmp_path, "t10k")


def test_a_contraction_keeps_its_tags_if_its_parts_spell_it(tmp_path):
    pytest.importorskip("conllu")
    from examples.pos_tags import treebank

    rows = "1-3 I'd've _, 1 I PRON, 2 'd AUX, 2.1 x VERB, 3 've AUX, 4-5 au _, 4 à ADP, 5 le DET"
    rows += ", 6-7 Ann's _, 6 Ann PROPN, 7 's PART"
    lines = ["{}\t{}\t_\t{}".format(*row.split()) + "\t_" * 6 + "\n" for row in rows.split(", ")]
    (path := tmp_path / "a.conllu").write_text(("".join(lines) + "\n") * 3, "utf-8")
    words, tags, _ = treebank.read(path)[0]
    assert words == ["I", "'d", "'ve", "au", "Ann", "'s"]
    names = [treebank.TAGS[tag] if tag >= 0 else None for tag in tags]
    assert names == ["PRON", "AUX", "AUX", None, "PROPN", "PART"]


def test_parts_of_speech(tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples.pos_tags import __main__ as pos_tags
    from examples.pos_tags import treebank

    path = tmp_path / "tiny.conllu"
    path.write_bytes(
        (SENTENCE * 33).replace("\n\n", "\n \n").replace("\n", "\r\n").encode("utf-16")
    )
    sentences = treebank.read(path)
    features = [[""] * 3, ["Sing", "", "Masc"], [""] * 3, ["Plur", "", ""], [""] * 3]
    words = ["Le", "chat", "du", "voisin", "dort"]
    assert sentences == [(words, [5, 7, -100, 7, 15], features)] * 33

    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "le",
        "chat",
        "du",
        "voi",
        "##sin",
        "dort",
    ]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    torch.manual_seed(0)  # the weights decide which words the report quotes
    transformers.BertModel(
        transformers.BertConfig(vocab_size=len(pieces), **sizes)
    ).save_pretrained(tmp_path)
    # One sentence, however often it is repeated, would be no evidence.
    filler = "9\tdort\tdormir\tVERB\t_\t_\t0\troot\t_\t_\n"
    path.write_text("".join(filler * count + SENTENCE for count in range(33)))
    pos_tags.main(
        path, str(tmp_path), ["encoder.layer.0.intermediate"], tmp_path / "out", sentences=33
    )
    found = ncd.load(tmp_path / "out/dissection.ncd")
    assert found.profile["concept_known"].sel(concept="Number:Plur") == 44
    assert set(found.detectors["concept"]) == {"Number:Plur"}
    assert '"voi","##sin"' in (tmp_path / "out/report.html").read_text()


def test_masks(tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples.masks import __main__ as masks

    random = np.random.default_rng(0)
    (tmp_path / "labels.txt").write_text("ground\nlamp\n\n")
    for folder in ("photos", "masks"):
        (tmp_path / folder).mkdir()
    for name in range(40):
        mask = np.zeros((64, 96), np.uint8)
        top, left = 16 * random.integers((4, 6))
        mask[top : top + 16, left : left + 16] = 1
        Image.fromarray(200 * mask + random.integers(50, size=mask.shape, dtype=np.uint8)).save(
            tmp_path / f"photos/{name}.jpg"
        )
        Image.fromarray(mask).save(tmp_path / f"masks/{name}.png")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    masks.main(tmp_path, str(tmp_path), ["encoder.stages.?"], tmp_path / "out", None)
    for grid in ("16x24", "8x12"):
        assert set(ncd.load(tmp_path / f"out/dissection-{grid}.ncd").detectors["concept"]) == {
            "lamp"
        }
        assert "lamp" in (tmp_path / f"out/formulas-{grid}.csv").read_text()
    (tmp_path / "masks/3.png").unlink()
    with pytest.raises(ncd.NcdError, match=r"no mask .*3\.png"):
        masks.main(tmp_path, str(tmp_path), out=tmp_path / "other", photos=None)
