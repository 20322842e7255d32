"""Tagged sentences, as tools and data sets write them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
from haltwise import HaltwiseError
from reading import inputs, pairs, read

SENTENCES = [[("Ada", "B-PER"), ("saw", "O"), ("#", "O"), ("1", "O")], [("O", "O"), ("Paris", "B-LOC"), (".", "O")]]
FORMS = {  # A header, what stands above each sentence, and a line of sentence `s` and word `n`.
    "plain.conll": ("", "", "{word} {tag}"),
    "tabs.txt": ("", "# checked\n", "{word}\t{tag}"),
    "comments.conll": ("", "# checked\n# id 7\tdomain=en\n", "{word} _ _ {tag}"),
    "wide.conll": ("", "", "{word}\u3000{tag}"),
    "numbered.conll": ("", "", "{n}\t{word}\t{tag}"),
    "turned.bio": ("", "", "{tag}\t{word}"),
    "universal.iob2": ("", "# sent_id = 1\n", "{n}\t{word}\t{tag}\t-\tann"),
    "offsets.conll": ("", "", "{word} {tag} {n}0 {n}5"),
    "documents.conll": ("", "", "doc{s} 0 {n} {word} {tag}"),
    "spans.conll": ("", "", "{s}-{n}\t{n}0-{n}5\t{word}\t{tag}"),
    "no gaps.conll": ("", "", "{n}\t{word}\t{tag}"),
    "no gaps.txt": ("", "", "{s}\t{word}\t{tag}"),
    "no gaps.csv": ("token_id,word,tag\n", "", "{n},{word},{tag}"),
    "plural.conll": ("words labels\n", "", "{word} {tag}"),
    "header.tsv": ("token\ttag\n", "", "{word}\t{tag}"),
    "named.txt": ("Label\tWord\n", "", "{tag}\t{word}"),
    "a.conllu": ("", "#note\n# checked\n# id 7\tdomain=en\n", "{n}\t{word}\t_\t{tag}" + "\t_" * 6),
    "ids.csv": ("sentence_id,words,labels\n", "", "{s},{word},{tag}"),
    "first row.csv": ("Sentence #,Word,POS,Tag\n", "Sentence: {s}", ",{word},NN,{tag}"),
    "gaps.csv": ("word,label\n", "", "{word},{tag}"),
    "a.jsonl": ("", "", '{{"id": {s}, "token": "{word}", "ner_tag": "{tag}"}}'),
}


def write(folder, name, sentences):
    header, above, line = FORMS[name]
    blocks = [
        above.format(s=s) + "".join(line.format(s=s, n=n, word=w, tag=t) + "\n" for n, (w, t) in enumerate(each, 1))
        for s, each in enumerate(sentences)
    ]
    (folder / name).write_text(header + ("" if name.startswith(("ids", "no gaps")) else "\n").join(blocks))
    return folder / name


def tagged(path, **options):
    found = [(each.source.split(), each.target) for each in read(path, "tagging", **options)[0]]
    return [list(zip(words, haltwise.read_list(str(tags)), strict=True)) for words, tags in found]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_words_and_their_tags(tmp_path, name):
    assert tagged(write(tmp_path, name, SENTENCES)) == SENTENCES


@settings(max_examples=80)
@given(
    st.lists(
        st.lists(st.tuples(st.text("aé猫.-#", min_size=1), st.sampled_from(["O", "B-X"])), min_size=1), max_size=4
    ),
    st.sampled_from([name for name in FORMS if "no gaps" not in name]),  # Those need mostly longer sentences.
)
def test_any_sentences_round_trip(tmp_path_factory, sentences, name):
    assert tagged(write(tmp_path_factory.mktemp("tags"), name, SENTENCES + sentences)) == SENTENCES + sentences


@pytest.mark.parametrize("blank", ["\xa0", "\u3000", " "])
@pytest.mark.parametrize("gap", ["\t", " "])
def test_a_word_that_is_only_space_keeps_its_tag(tmp_path, blank, gap):
    (path := tmp_path / "a.conll").write_text(f"go{gap}O\n{blank}{gap}B-X\n1\xa0000{gap}O\n")
    assert pairs(path, "tagging") == [("go _ 1_000", ["O", "B-X", "O"])]


def test_a_row_may_hold_a_word_with_a_space(tmp_path):
    (tmp_path / "a.csv").write_text("sentence_id,word,tag\n1,in,O\n1,New York,B-LOC\n2,go,O\n")
    assert tagged(tmp_path / "a.csv") == [[("in", "O"), ("New_York", "B-LOC")], [("go", "O")]]


def test_other_columns_are_named_and_can_be_chosen(tmp_path):
    (path := tmp_path / "a.conll").write_text("Ada NNP B-NP B-PER\nsaw VBD B-VP O\n")
    (example,), (notice,) = read(path, "tagging")
    assert (example.target, "2 column(s) are not used: 2, 3" in notice) == (["B-PER", "O"], True)
    chosen = {"reader": "conll", "options": {"word_column": 2, "tag_column": 3}}
    assert tagged(path, **chosen) == [[("NNP", "B-NP"), ("VBD", "B-VP")]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 Ada B-PER O\n2 saw O O\n", "columns 3 and 4 could each hold the tags"),
        ("NN cat\nNN dog\nNN bird\n", "either could hold the words"),
        ("1 Ada\n2 saw\n\n1 it\n", "only a column of words"),
    ],
)
def test_two_readings_are_refused(tmp_path, text, cause):
    (tmp_path / "a.conll").write_text(text)
    with pytest.raises(HaltwiseError, match=cause):
        read(tmp_path / "a.conll", "tagging")


@pytest.mark.parametrize("text", ["Ada B-PER\nsaw O\n\nit O\n", "Ada\nsaw\n\nit\n"])
def test_inputs_in_conll_are_sentences_not_lines(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert [each.source for each in inputs(tmp_path / "a.txt", "tagging")] == ["Ada saw", "it"]


def test_sequences_without_spaces_are_not_taken_for_the_words_of_one_sentence(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,tags\n1,ACG,x y x\n\n1,TT,y y\n")
    assert [each.source for each in read(tmp_path / "a.csv", "tagging")[0]] == ["ACG", "TT"]
