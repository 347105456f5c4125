"""Asks Transformers about a Whisper model: `python -m exporters.whisper`.

It reads request.json and sound.npy. It writes logits.npy, with a row for each of the tokens.
"""

from typing import Any

import numpy as np

from . import answer_request


def main(request: dict[str, Any]) -> None:
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(
        request["source"], dtype=torch.float32, use_safetensors=True
    ).requires_grad_(False)
    try:
        extractor = WhisperFeatureExtractor.from_pretrained(request["source"])
    except OSError:  # A trainer may have saved none.
        extractor = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
    features = extractor(np.load("sound.npy"), sampling_rate=request["rate"], return_tensors="pt")
    tokens = torch.tensor([request["tokens"]])
    np.save("logits.npy", model(features.input_features, decoder_input_ids=tokens).logits[0])


if __name__ == "__main__":
    answer_request(main)
