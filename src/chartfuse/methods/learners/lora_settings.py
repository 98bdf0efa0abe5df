"""The settings of LoRA fine-tuning, which can be read without importing PyTorch."""

from pydantic import Field

from chartfuse.methods.learner import MethodSettings


class LoraSettings(MethodSettings):
    """The settings of LoRA fine-tuning."""

    rank: int = Field(default=8, ge=0)
    """This is the rank of the adapters. With 0, only the head is trained, on hidden states that
    are computed once."""
    alpha: float = Field(default=16, gt=0)
    """The output of an adapter is multiplied by `alpha` divided by `rank`."""
    dropout: float = Field(default=0.05, ge=0, lt=1)
    """This is the dropout probability on the inputs of the adapters."""
    layers: int | None = Field(default=None, ge=1)
    """This many of the top layers get adapters. The default is all with CUDA, and otherwise 2."""
    learning_rate: float = Field(default=3e-4, gt=0)
    """This is the peak learning rate of AdamW."""
    batch_size: int = Field(default=8, ge=1)
    """Each training step uses this many encounters."""
    epochs: int = Field(default=4, ge=1)
    """Training runs for at most this many epochs, and checks the held-out loss twice in each."""
    max_steps: int | None = Field(default=None, ge=1)
    """If set, training runs for at most this many steps, and `epochs` is not used."""
    warmup_steps: int = Field(default=2, ge=0)
    """The learning rate rises to its peak over this many steps."""
    weight_decay: float = Field(default=0.01, ge=0)
    """This is the weight decay of AdamW."""
    patience: int = Field(default=2, ge=1)
    """Training stops after this many checks without a lower held-out loss."""
    eight_bit: bool | None = None
    """If true, the base model is loaded in 8 bits, on CUDA with the `cuda` extra. It is off by
    default, because an 8-bit model's output for one chart depends on the others in its batch."""
