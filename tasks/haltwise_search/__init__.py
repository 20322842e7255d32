"""Search: reranking a query's passages, and finding the answer to a question in its context."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("ranking", "haltwise_search.ranking:Ranking")
    register("question_answering", "haltwise_search.questions:QuestionAnswering")


@haltwise.hookimpl
def register_readers(register: haltwise.Register) -> None:
    register("squad", "haltwise_search.squad:Squad")
