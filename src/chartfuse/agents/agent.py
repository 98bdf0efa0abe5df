"""An agent: a language model with its instructions. It returns the text that it generates."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from chartfuse.agents.charts import join_nonempty
from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.evidence.filtering import SentenceFilter
from chartfuse.agents.generation import Generation
from chartfuse.agents.images import VisionModelClient
from chartfuse.agents.prompts import ChatBuilder, build_instructions
from chartfuse.cohort.faults import emit_warning
from chartfuse.engines.backend import GenerationResult
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.registry import find_chat_model
from chartfuse.labels.task import Task
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError

_TOKEN_MARGIN = 8
"""A text can have a few more tokens inside a chat than alone."""
_MIN_CHART_TOKENS = 64
_SEPARATORS = ("\n\n", "\n", ". ", "; ", " ")
"""Where a long text can be split, in order of preference."""


def locate_agent_model(name: str, run_context: RunContext) -> ModelFiles:
    """Return the model that `run_context` configures for the agent `name`."""
    model_name, model_pool = run_context.agents.get_agent(name).model, run_context.model_pool
    return find_chat_model(model_pool, "vision" if name == "images" else "llm", model_name)


class Agent:
    """The text agent `name`, with instructions for `task` and the settings of `run_context`.

    Its replies pass through `sentence_filter`, if there is one.
    """

    def __init__(
        self,
        name: str,
        task: Task,
        run_context: RunContext,
        sentence_filter: SentenceFilter | None = None,
    ) -> None:
        settings = run_context.agents.get_agent(name)
        has_verdict = name == "aggregator" and run_context.agents.verdict
        self._is_customized = any([settings.model, settings.prompt, settings.examples, has_verdict])
        self.name, self._sentence_filter = name, sentence_filter
        self.llm = LanguageModelClient(run_context, locate_agent_model(name, run_context))
        self.max_tokens = run_context.agents.get_max_tokens(name)
        self.chat_builder = ChatBuilder(name, task, run_context.agents)

    def compute_chart_budget(self) -> int:
        """Return how many tokens of a chart fit in one chat. Raise `InputError` if too few do."""
        empty_chat = self.chat_builder.build_chat("")
        budget = self.llm.count_free_tokens(empty_chat, self.max_tokens) - _TOKEN_MARGIN
        if budget < _MIN_CHART_TOKENS:
            raise InputError(
                f"The {self.name} agent's prompt, examples and reply leave {max(budget, 0)} tokens "
                f"for the chart; at least {_MIN_CHART_TOKENS} are required. "
                "Raise agents.context, lower agents.max_tokens, or shorten the prompt."
            )
        return budget

    def copy_short_texts(
        self, texts: Mapping[int, str], exempt_sizes: Mapping[int, int] | None = None
    ) -> dict[int, Generation]:
        """Return, by row, each of `texts` that is no longer than a reply, as its own summary.

        `exempt_sizes` has, by row, the tokens of a text that are a summary already. There are no
        copies if the study gives this agent a model, prompt or examples, or asks for its verdict.
        """
        if self._is_customized:
            return {}
        sizes, exempt_sizes = self.llm.count_tokens(list(texts.values())), exempt_sizes or {}
        return {
            row: Generation(row, self.name, [], text, 0, 0, source=text)
            for (row, text), size in zip(texts.items(), sizes, strict=True)
            if size - exempt_sizes.get(row, 0) <= self.max_tokens
        }

    def generate_summaries(
        self, rows: Sequence[int], sources: Sequence[str], limits: Sequence[int] | None = None
    ) -> list[Generation]:
        """Summarize `sources`, which belong to `rows` and fit the chart budget.

        `limits` has the maximum tokens of each summary. The default is `max_tokens`.
        """
        chats = [self.chat_builder.build_chat(source) for source in sources]
        limits = limits or [self.max_tokens] * len(chats)
        replies = self.llm.generate(self.name, chats, limits)
        _warn_of_empty_replies(self.name, replies)
        generations = [
            Generation(row, self.name, chat, *reply, source=source)
            for row, chat, reply, source in zip(rows, chats, replies, sources, strict=True)
        ]
        if self._sentence_filter is None:
            return generations
        return [*map(self._sentence_filter.filter_reply, generations, limits, strict=True)]

    def condense_texts(
        self, texts: Sequence[str], budgets: Sequence[int], forced_indices: Sequence[int] = ()
    ) -> tuple[list[str], list[Generation]]:
        """Return `texts` within their token `budgets`, and the generations that this required.

        A long text is split into chunks, which are summarized, recursively. A text that fits is
        unchanged, unless its index is in `forced_indices`.
        """
        texts, chunk_size = list(texts), self.compute_chart_budget()
        pending = sorted(
            {*forced_indices, *self._find_over_budget(dict(enumerate(texts)), budgets)}
        )
        generations: list[Generation] = []
        while pending:
            chunks = [
                (row, *chunk)
                for row in pending
                for chunk in self._split_text(texts[row], chunk_size)
            ]
            rows, sources, sizes = zip(*chunks, strict=True)
            # A text that is over its budget at least halves in each round, so the loop terminates.
            limits = [
                min(
                    self.max_tokens,
                    budgets[row],
                    self.max_tokens if row in forced_indices else size // 2 + 1,
                )
                for row, size in zip(rows, sizes, strict=True)
            ]
            replies, summaries = self.generate_summaries(rows, sources, limits), defaultdict(list)
            generations += replies
            for reply, limit in zip(replies, limits, strict=True):
                summaries[reply.row].append(self._truncate_text(reply.text, 1.8 * limit + 1))
            for row in pending:
                texts[row] = join_nonempty(summaries[row], "\n")
            pending = self._find_over_budget({row: texts[row] for row in pending}, budgets)
            forced_indices = ()
        return texts, generations

    def _truncate_text(self, text: str, token_limit: float) -> str:
        """A server's token counts are estimates, and condensing ends only if they decrease."""
        while self.llm.count_tokens([text])[0] > token_limit:
            text = text[: len(text) * 19 // 20].rstrip()
        return text

    def _find_over_budget(self, texts: Mapping[int, str], budgets: Sequence[int]) -> list[int]:
        # A token has at least one byte, so most texts need not be tokenized.
        rows = [row for row, text in texts.items() if len(text.encode()) > budgets[row]]
        sizes = zip(rows, self.llm.count_tokens([texts[row] for row in rows]), strict=True)
        return [row for row, size in sizes if size > budgets[row] + _TOKEN_MARGIN // 2]

    def _split_text(self, text: str, chunk_size: int) -> Iterator[tuple[str, int]]:
        """Yield similar-sized chunks of `text` of at most `chunk_size` tokens, with their sizes."""
        (size,) = self.llm.count_tokens([text])
        if size <= chunk_size:
            yield text, size
            return
        chunk_count, start = math.ceil(1.1 * size / chunk_size), 0
        for chunk_number in range(1, chunk_count + 1):
            end = len(text) * chunk_number // chunk_count
            if chunk_number < chunk_count:
                end = _find_split_offset(text, end - len(text) // chunk_count // 10, end)
            yield from self._split_text(text[start:end].strip(), chunk_size)
            start = end


def describe_images(
    rows: Sequence[int], paths: Sequence[str], task: Task, run_context: RunContext
) -> list[Generation]:
    """Run the image agent of `run_context` for `task` on the files `paths` of `rows`."""
    if not paths:
        return []
    settings = run_context.agents
    examples = [f"{example.input}\n{example.output}" for example in settings.images.examples]
    # Vision models are tuned on a single turn: an image, followed by the instructions.
    chat = [
        {
            "role": "user",
            "content": join_nonempty([build_instructions("images", task, settings), *examples]),
        }
    ]
    replies = VisionModelClient(
        run_context, locate_agent_model("images", run_context)
    ).describe_images("images", [chat] * len(paths), paths, settings.get_max_tokens("images"))
    _warn_of_empty_replies("images", replies)
    return [
        Generation(row, "images", chat, *reply, image=path)
        for row, path, reply in zip(rows, paths, replies, strict=True)
    ]


def _warn_of_empty_replies(name: str, replies: Sequence[GenerationResult]) -> None:
    if empty_count := sum(not reply.text for reply in replies):
        emit_warning(f"The {name} agent wrote nothing for {empty_count} of {len(replies)} chats.")


def _find_split_offset(text: str, start: int, end: int) -> int:
    """Return the offset after the preferred separator in `text[start:end]`, or else `end`."""
    for separator in _SEPARATORS:
        if (offset := text.rfind(separator, start, end)) >= 0:
            return offset + len(separator)
    return end
