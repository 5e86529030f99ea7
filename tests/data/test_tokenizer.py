"""The tokens of scraped text, and the tokens of version 1, which stored runs depend on."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, read_clinc_rows, write_csv

import tavae_dist
from tavae_dist.data.tokenizer import Tokenizer, is_address

tokenize = Tokenizer(lowercase=True, pretokenized=False)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("R&amp;D &amp;lt;3 &#128512; &nothing; AT&T;", "r&d < 3 😀 & nothing ; at&t ;"),
        ("Good.<br /><br />The <i>end</i>: a <b and c> d", "good . the end : a < b and c > d"),
        ("&lt;b&gt;Bush #39;s quot;plan", "bush 's \" plan"),
        (r"Good.\nThe C:\new", r"good . the c : \ new"),
        ("Itâ€™s a cafÃ©, naÃ¯ve", "it 's a café , naïve"),
        ("Größe, «été», AÇÃO, Россия", "größe , « été » , ação , россия"),
        ("I can´t", "i ca n't"),
        ("(see https://t.co/a_B?x=1&y=2).", "( see https://t.co/a_b?x=1&y=2 ) ."),
        ("a.b@mail.example.org, pic.twitter.com/x1", "a.b@mail.example.org , pic.twitter.com/x1"),
        ("@Bob_1's #NLP2 is #1 in C#", "@bob_1 's #nlp2 is # 1 in c #"),
        ("看http://a.cn/x很好", "看 http://a.cn/x 很 好"),
        ("It ended.Come back", "it ended . come back"),
    ],
)
def test_scraped_text_is_repaired_and_tokenized(text, tokens):
    assert tokenize(text) == tokens.split()


def test_only_urls_and_emails_are_addresses():
    tokens = tokenize("www.example.de/a amazon.com me@example.de http e-mail o'clock")
    assert list(map(is_address, tokens)) == [True] * 3 + [False] * 3


def test_version_1_keeps_its_tokens():
    text = "@Bob &amp; http://a.com/x cafÃ© 博物馆 をのみます น้ำ<br>"
    expected = "@ bob & amp ; http : / / a . com / x cafã © 博 物 馆 をのみます น้ํ า < br >"
    assert Tokenizer(True, False, version=1)(text) == expected.split()


@given(st.text(st.sampled_from("ab1 .,'-?!$()é"), max_size=30))
def test_versions_agree_on_plain_text(text):
    assert tokenize(text) == Tokenizer(True, False, version=1)(text)


@pytest.mark.parametrize(("version", "equivalent"), [(1, "my & amp ; card"), (2, "my & card")])
def test_run_and_export_tokenize_as_trained(version, equivalent, tavae, tmp_path):
    rows = [(f"{text} &amp;",) for text, _ in read_clinc_rows(every=60)]
    path = write_csv(tmp_path / "rows.csv", [("text",), *rows])
    settings = (f"data.path={path}", f"data.preparation_version={version}", "train.max_steps=2")
    run_directory = tavae("train", *TINY, *settings)["run_dir"]
    tavae("export", run_directory, "exported")
    for directory in (run_directory, "exported"):
        texts = ["my &amp; card", equivalent, "my card"]
        raw, same, other = tavae_dist.load(directory, device="cpu").infer(texts).z_s
        assert raw == pytest.approx(same, abs=1e-6)
        assert raw != pytest.approx(other, abs=1e-6)
