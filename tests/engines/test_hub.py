import json

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from chartfuse.engines.encoders.encoder import Encoder
from chartfuse.engines.hub import locate_model
from tests.tiny_encoders import save_encoder


def test_camembert_loads_with_a_bpe_tokenizer(tmp_path):
    note, tokenizer = "œdème aigu du poumon", Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special_tokens = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    trainer = trainers.BpeTrainer(vocab_size=24, special_tokens=special_tokens, show_progress=False)
    tokenizer.train_from_iterator([note], trainer)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    save_encoder(tmp_path, "camembert", hf.AutoModelForTokenClassification)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "CamembertTokenizer", "pad_token": "<pad>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    encoder = Encoder(locate_model(str(tmp_path)), "AutoModelForTokenClassification", "fp32")

    window_tokenizer = encoder.create_window_tokenizer(64, 0)
    (window,) = window_tokenizer.split_windows(window_tokenizer.tokenize_texts([note])[0])
    assert window.ids == tokenizer.encode(note).ids
    assert next(encoder.compute_outputs([window]))[1].shape == (len(window.ids), 2)
