"""Small text encoders and taggers with random weights, of the architectures that presets name."""

import string

import torch
import transformers as hf
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = "patient with and no severe mild pain cough rash fever stable calm alert tired given"
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
ENCODERS = {
    "bert": (hf.BertConfig, {}),
    "modernbert": (
        hf.ModernBertConfig,
        {"bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3},
    ),
    "camembert": (hf.CamembertConfig, {"max_position_embeddings": 514}),
    "deberta": (hf.DebertaV2Config, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
}


def create_word_piece_tokenizer():
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS.split(), *letters, *string.punctuation]
    pieces += [f"##{letter}" for letter in letters]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def save_encoder(directory, architecture, auto_class=hf.AutoModel, **options):
    config, extra = ENCODERS[architecture]
    tokenizer = create_word_piece_tokenizer()
    torch.manual_seed(0)
    model = auto_class.from_config(config(vocab_size=len(tokenizer), **SHAPE | extra | options))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
