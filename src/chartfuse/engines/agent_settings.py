"""The `[agents]` table of a study."""

from pydantic import Field

from chartfuse.runtime.settings import Settings

AGENT_NAMES = ("text", "measurements", "images", "aggregator")


class AgentExample(Settings):
    """A worked example, which precedes each chart in the agent's chat."""

    input: str
    """This is the text that the agent reads."""
    output: str
    """This is the expected reply."""


class PerAgentSettings(Settings):
    """The keys of one agent's table, such as `[agents.text]`."""

    model: str | None = None
    """The agent uses this model, a hub name or a local directory. The default is `models.llm`, or
    `models.vision` for the image agent."""
    prompt: str | None = None
    """These are the agent's instructions. A study file can also give the path of a .txt or .md
    file that contains them. They are the whole instruction: any text after the placeholder
    `{chart}` follows the chart. By default they are built from the task."""
    examples: tuple[AgentExample, ...] = ()
    """The agent sees these worked examples, each with an `input` and an `output`."""
    max_tokens: int | None = Field(default=None, ge=1)
    """This agent generates at most this many tokens. The default is `agents.max_tokens`."""


class AgentSettings(Settings):
    """The keys of the `[agents]` table."""

    max_tokens: int = Field(default=256, ge=1)
    """An agent generates at most this many tokens in one reply."""
    context: int = Field(default=4096, ge=256)
    """A chat has at most this many tokens, including the reply. A longer chart is split into
    chunks and condensed."""
    verdict: bool = False
    """If true, the aggregator ends its summary with its own answer to the question."""
    verbatim: bool = False
    """If true, notes keep their uppercase words, line wrapping and scanned barcodes, which takes
    more tokens."""
    trends: bool = True
    """If true, a test with several results also has the age of the last one, any reversal of its
    direction, and their count."""
    full_text: bool = False
    """If true, the agents of `moma` and `summarize` read whole notes, and also summarize a text
    that is no longer than a reply. Those of `moma-paper` always do."""
    excerpt_length: int = Field(default=1000, ge=300)
    """Of longer notes, the agents read this many characters and a tenth of the rest: the passages
    that bear most on the task. `full_text` overrides it."""
    text: PerAgentSettings = PerAgentSettings()
    """This table configures the specialist that condenses notes too long for the aggregator."""
    measurements: PerAgentSettings = PerAgentSettings()
    """This table configures the specialist for measurements, variables and codes."""
    images: PerAgentSettings = PerAgentSettings()
    """This table configures the specialist for images."""
    aggregator: PerAgentSettings = PerAgentSettings()
    """This table configures the agent that writes the final summary."""

    def get_agent(self, name: str) -> PerAgentSettings:
        """Return the settings of the agent `name`."""
        settings: PerAgentSettings = getattr(self, name)
        return settings

    def get_max_tokens(self, name: str) -> int:
        """Return the maximum length of a reply of the agent `name`."""
        return self.get_agent(name).max_tokens or self.max_tokens
