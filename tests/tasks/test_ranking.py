"""Reranking: scores as the source's, the cascade against a hand calculation, and the metrics against scikit-learn."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

import haltwise
import haltwise_runtime
import toys
from haltwise.acceleration import matching
from haltwise.cli import main
from haltwise.evaluation.scoring import run_depth
from haltwise.evaluation.sweep import sweep_of
from haltwise.model.matching import Matcher, Matches
from haltwise_runtime.ranking import MOST_RIVALS, trailing
from haltwise_search.ranking import Ranking
from servers import STORED, served

HALTING = STORED.with_name("format-2") / "accelerated-reranker"
QUERY, PASSAGES = "the spy", toys.sentences(12)


def write_queries(path, count=12):
    generator = random.Random(0)
    rows = (
        {"query": query, "passages": toys.sentences(8, seed), "relevant": [generator.randrange(8)]}
        for seed, query in enumerate(toys.sentences(count, -1))
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_scores_are_the_sources_through_a_sigmoid(converted):
    original, ours = converted("reranker")
    passages, model = [*PASSAGES, "", "salt " * 90], haltwise.load(ours)
    inputs = hf.AutoTokenizer.from_pretrained(original)(
        [(QUERY, each) for each in passages], padding=True, truncation=True, max_length=40, return_tensors="pt"
    )
    with torch.no_grad():
        wanted = hf.AutoModelForSequenceClassification.from_pretrained(original)(**inputs).logits[:, 0].sigmoid()
    found = model.rank(QUERY, passages)
    assert [each.index for each in found] == wanted.argsort(descending=True).tolist()
    assert [each["score"] for each in found] == pytest.approx(sorted(wanted.tolist())[::-1], abs=1e-5)
    assert model.rank(QUERY, passages, top_k=3) == found[:3]
    assert [each.score for each in model.predict([(QUERY, passages[2])])] == pytest.approx(
        wanted[2:3].tolist(), abs=1e-5
    )


def test_no_passages_rank_as_none_and_other_faults_are_named(converted):
    model = haltwise.load(converted("reranker")[1])
    assert model.rank(QUERY, []) == []
    assert [each.index for each in model.rank("spy " * 99, iter(["salt"]), top_k=5)] == [0]
    faults = {
        "not a str": (QUERY, "salt"),
        "not a dict": (QUERY, {"a": "salt"}),
        "one is None": (QUERY, ["a", None]),
        "empty": (" ", ["a"]),
    }
    for cause, arguments in (faults | {"top_k is 0": (QUERY, ["a"], 0)}).items():
        with pytest.raises(haltwise.HaltwiseError, match=cause):
            model.rank(*arguments)
    with pytest.raises(haltwise.HaltwiseError, match="rank is for a cross-encoder"):
        haltwise.load(STORED / "bert").rank(QUERY, PASSAGES)


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=12), st.integers(1, 6))
def test_the_best_never_trail(scores, top_k):
    gaps, bar = trailing(np.array(scores, np.float32), np.arange(len(scores)), top_k), sorted(scores)[::-1][:top_k][-1]
    assert gaps.tolist() == [bar - each if each < bar else -np.inf for each in scores]


@torch.no_grad()
def relevance(model, passage):
    """After each step before the cap, from the pair alone and a token of the query at a time."""
    batch, network = haltwise.Batch.of([model._loaded.read((QUERY, passage))]), model.network
    pinned = [*(batch.values[0] >= 0).nonzero()[:, 0].tolist(), batch.values.shape[1] - 1]
    matcher, trajectory = network.core.matcher, network.core.trajectory(network.encoder(batch))
    for states, probe, (gain, _) in zip(trajectory, matcher.probes, matcher.gains, strict=False):
        others = [state for place, state in enumerate(states) if place not in pinned]
        cosines = [max(0, *(torch.cosine_similarity(states[n], each, dim=0) for each in others)) for n in pinned]
        weights, opinions = (states[pinned] @ probe).T
        yield float(weights.softmax(dim=0) @ (gain * torch.tensor(cosines) ** 2 + opinions))


@pytest.mark.parametrize("top_k", [1, 4])
def test_the_cascade_is_that_of_a_calculation_by_hand(top_k):
    model, gap, running = haltwise.load(HALTING, overrides={"task.top_k": top_k}), 0.8, range(len(PASSAGES))
    depths = [model.max_steps] * len(PASSAGES)
    for step, scores in enumerate(zip(*(relevance(model, each) for each in PASSAGES), strict=True), start=1):
        bar = sorted(scores[index] for index in running)[-top_k]
        depths = [step if index in running and bar - scores[index] >= gap else n for index, n in enumerate(depths)]
        running = [index for index in running if depths[index] > step]
    (found,) = model.predict([(QUERY, PASSAGES)], threshold=1 / (1 + np.exp(-gap)), batch_size=1)
    assert found.steps == depths
    assert len({*depths}) > 2
    exact = [each for each in model.rank(QUERY, PASSAGES) if each.index in running][:top_k]
    assert found.ranking == [pytest.approx(each, abs=1e-4) for each in exact]


def test_lone_pairs_and_a_ranking_of_all_never_halt():
    model = haltwise.load(HALTING)
    assert {each.steps for each in model.rank(QUERY, PASSAGES, threshold=0.5)} == {model.max_steps}
    assert {each.steps[0] for each in model.predict([(QUERY, e) for e in PASSAGES], threshold=0.5)} == {model.max_steps}


def test_a_long_list_goes_in_groups_whose_best_meet():
    model, passages = haltwise.load(HALTING), toys.sentences(MOST_RIVALS + 9)
    groups = (model.rank(QUERY, each, 3, threshold=0.6) for each in (passages[:MOST_RIVALS], passages[MOST_RIVALS:]))
    best = sorted(each.score for group in groups for each in group)[:2:-1]
    assert [each.score for each in model.rank(QUERY, passages, 3, threshold=0.6)] == pytest.approx(best)


def test_one_pass_foretells_every_threshold(tmp_path):
    model = haltwise.load(HALTING)
    sweep = sweep_of(model, write_queries(tmp_path / "queries.jsonl"), None)
    for threshold in (0.52, 0.7):
        real = run_depth(model._loaded, sweep.store, model._loaded.halting.at(threshold), 32, "")
        assert [each.depths for each in sweep.at(threshold)] == [each.depths for each in real]
        assert sweep.scores(sweep.at(threshold)) == sweep.scores(real)


def test_metrics_match_scikit_learn_and_a_hand_calculation():
    task, scores = Ranking(Ranking.Options(top_k=3)), np.array([[5, 4, 3, 2, 1], [1, 2, 3, 4, 5], [1, 5, 2, 4, 3]])
    grades = np.array([[0, 2, 0, 1, 0], [1, 0, 0, 0, 0], [0, 1, 0, 0, 3]])
    answers = [{"ranking": [{"index": index} for index in (-row).argsort()[:3]]} for row in scores]
    metrics = task.metrics(answers, [{n: grade for n, grade in enumerate(row) if grade} for row in grades])
    assert metrics == pytest.approx({"mrr": (1 / 2 + 0 + 1) / 3, "ndcg": ndcg_score(grades, scores, k=3)})
    swapped = {"ranking": [{"index": index} for index in (1, 0, 2)]}
    assert [task.risk(each, answers[0]) for each in (*answers[:2], swapped)] == pytest.approx([0, 8 / 9, 1 / 3])


def test_a_row_for_each_passage_reads_like_a_list(tmp_path, converted):
    model, listed = haltwise.load(converted("reranker")[1]), write_queries(tmp_path / "queries.jsonl")
    queries = list(map(json.loads, listed.read_text().splitlines()))
    rows = [(q["query"], each, int(n in q["relevant"])) for q in queries for n, each in enumerate(q["passages"])]
    long = toys.write_csv(tmp_path / "rows.csv", [("query", "passage", "label"), *rows])
    flagged = [(q["query"], q["passages"], [int(n in q["relevant"]) for n in range(8)]) for q in queries]
    printed = toys.write_csv(tmp_path / "printed.csv", [("query", "documents", "labels"), *flagged])
    assert haltwise.evaluate(model, long) == haltwise.evaluate(model, listed) == haltwise.evaluate(model, printed)
    listed.write_text(json.dumps(queries[0] | {"relevant": [8]}))
    with pytest.raises(
        haltwise.HaltwiseError, match="passage 8 is called relevant, but this query's are numbered 0 to 7"
    ):
        haltwise.evaluate(model, listed)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"passages": PASSAGES[:3], "labels": [0, 1]}], "2 labels for 3 passages"),
        ([{"passages": PASSAGES[:3], "relevant": [0, 0, 1]}], "listed twice"),
        ([{"query": each, "passage": each, "label": 1} for each in PASSAGES], "nothing to rank"),
        ([{"positive": PASSAGES}], "columns such as query and passages"),
    ],
)
def test_unclear_lists_are_refused(tmp_path, rows, cause):
    (data := tmp_path / "queries.jsonl").write_text("\n".join(json.dumps({"query": QUERY} | each) for each in rows))
    with pytest.raises(haltwise.HaltwiseError, match=cause):
        haltwise.evaluate(HALTING, data)


def test_the_sources_own_limit_and_activation_are_kept(tmp_path, converted):
    original = shutil.copytree(converted("reranker")[0], tmp_path / "original")
    (original / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    (original / "config_sentence_transformers.json").write_text('{"activation_fn": "torch.nn.Identity"}')
    kept = haltwise.load(converted("reranker")[1]).rank(QUERY, ["salt " * 5])[0].score  # The query is 4 tokens.
    (cut,) = haltwise.convert(original, tmp_path / "ours").rank(QUERY, ["salt " * 30])
    assert 1 / (1 + np.exp(-cut.score)) == pytest.approx(kept, abs=1e-5)


def test_a_matcher_is_fitted_to_what_sets_rivals_apart():
    """The wanted score is a token's cosine, and each query has a level of its own that must not matter."""
    torch.manual_seed(0)

    def contest(level):
        cosines, rivals, yes = torch.rand(8, 1), torch.arange(8), torch.ones(8, 1, dtype=torch.bool)
        matches = Matches(torch.randn(8, 1, 4), yes, rivals, cosines, torch.zeros(8), yes[:, 0])
        return matching._Contest(matches, 5 * cosines[:, 0] ** 2 + level + 0.5 * torch.randn(8))

    fitted = matching._fit(Matcher(4, 1), list(map(contest, range(60))), 60, are_scores=True)
    assert fitted["gains"][0, 0].item() == pytest.approx(5 / 0.5, rel=0.2)  # In units of its error.


def test_the_command_takes_a_query_and_then_its_passages(capsys):
    assert main(["predict", str(HALTING), QUERY, *PASSAGES, "--set", "task.top_k=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ranking"] == haltwise.load(HALTING).rank(QUERY, PASSAGES, 2)


@pytest.mark.parametrize("rows_a_call", [1024, 20])
def test_an_export_halts_the_same_passages(exported, monkeypatch, rows_a_call):
    monkeypatch.setattr("haltwise_runtime.engine.driver._ROWS_A_CALL", rows_a_call)
    ours, runtime = haltwise.load(HALTING), haltwise_runtime.load(exported("format-2/accelerated-reranker")[0])
    (wanted,), (found,) = (each.predict([(QUERY, PASSAGES)], threshold=0.55) for each in (ours, runtime))
    assert found.steps == wanted.steps
    assert min(found.steps) < ours.max_steps
    assert runtime.rank(QUERY, PASSAGES, 2) == [pytest.approx(each, abs=1e-4) for each in ours.rank(QUERY, PASSAGES, 2)]


def test_the_server_reranks_as_cohere_and_jina_do():
    with served(HALTING, batch_size=4) as client:
        wanted, body = client.model.rank(QUERY, PASSAGES, 3, threshold=0.55), {"model": "any", "query": QUERY}
        reply = client.post("/v2/rerank", json=body | {"documents": PASSAGES, "top_n": 3, "threshold": 0.55}).json()
        assert [(e["index"], e["relevance_score"]) for e in reply["results"]] == [(e.index, e.score) for e in wanted]
        bodies = [{"query": each, "documents": PASSAGES, "top_n": 2} for each in PASSAGES[:6]]
        replies = ThreadPoolExecutor(6).map(lambda each: client.post("/rerank?threshold=0.55", json=each), bodies)
        alone = [[e.index for e in client.model.rank(query, PASSAGES, 2, threshold=0.55)] for query in PASSAGES[:6]]
        assert [[each["index"] for each in reply.json()["results"]] for reply in replies] == alone
        documents = [{"text": each, "id": index} for index, each in enumerate(PASSAGES)]
        results = client.post("/rerank", json=body | {"documents": documents, "return_documents": True}).json()[
            "results"
        ]
        assert [each["document"] for each in results] == [
            documents[e.index] for e in client.model.rank(QUERY, PASSAGES)
        ]
        assert client.post("/rerank", json=body | {"documents": []}).json()["results"] == []
        for fault in ({"documents": "one"}, {"documents": [{"title": "a"}]}, {"documents": ["a"], "top_n": 0}):
            refusal = client.post("/v1/rerank", json=body | fault)
            assert (refusal.status_code, [*fault][-1] in refusal.json()["message"]) == (422, True)
        (pair,) = client.post("/predict", json={"query": QUERY, "passage": PASSAGES[0]}).json()["predictions"]
        assert pair == vars(client.model.predict([(QUERY, PASSAGES[0])])[0])


@pytest.mark.slow
def test_bench_and_trace_take_passages_for_segments(tmp_path, hasty):
    model, data = haltwise.load(HALTING), write_queries(tmp_path / "queries.jsonl")
    rows = {each["name"]: each for each in haltwise.bench(model, data)["rows"]}
    assert rows["adaptive"]["flops"] < rows["full"]["flops"]
    frame, first = haltwise.trace(model, data, tmp_path / "trace.csv"), json.loads(data.read_text().splitlines()[0])
    own = frame[frame["example"] == 0]
    assert own["text"].tolist() == first["passages"]
    assert own["steps"].tolist() == model.predict([(first["query"], first["passages"])])[0].steps
    assert (own["region"] == "relevant passage").to_numpy().nonzero()[0].tolist() == first["relevant"]
    haltwise.compare([tmp_path / "trace.csv"], tmp_path / "page.html")
    assert "relevant passage" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_a_reranker_learns_from_lists(tmp_path):
    generator, rows = random.Random(0), []
    for number in range(120):
        passages = [f"{generator.choice(each)} of {number}" for each in generator.sample([*toys.WORDS.values()], 3)]
        relevant = [index for index, each in enumerate(passages) if each.split()[0] in toys.WORDS["NA"]]
        rows.append(json.dumps({"query": f"which {number}", "passages": passages, "relevant": relevant}))
    (data := tmp_path / "queries.jsonl").write_text("\n".join(rows))
    model = haltwise.train("rerank", data, tmp_path / "model", overrides=toys.QUICK | {"task.top_k": 1})
    assert haltwise.evaluate(model, data)["metrics"] == {"mrr": 1, "ndcg": 1}
