"""Programs on optimum and sentence-transformers that know nothing of mindrt, and print their answers.

    python -m tests.compat.hugging_face PROGRAM

Each model is exported at its first use, and kept beside the zoo's.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

TEXTS = ["A cat.", "The kitten slept on the windowsill all afternoon.", "Taxes are due in April."]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def exported(repository, task):
    from huggingface_hub import cached_assets_path

    folder = cached_assets_path("mindrt", "zoo", "optimum") / repository.replace("/", "--")
    if not folder.exists():
        from optimum.exporters.onnx import main_export

        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            main_export(repository, draft, task, library_name="transformers", do_validation=False)
            draft.rename(folder)
    return folder


def tokenised(folder, texts, **settings):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, **settings)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt")


def generated(model, inputs, **settings):
    """The tokens, and some of the logits of each step."""
    result = model.generate(**inputs, max_new_tokens=12, return_dict_in_generate=True, output_logits=True, **settings)
    return result.sequences.tolist(), [step[:, :200].tolist() for step in result.logits]


def features():
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    folder = exported(MINILM, "feature-extraction")
    hidden = [
        ORTModelForFeatureExtraction.from_pretrained(folder, use_io_binding=bound)(**tokenised(folder, TEXTS))[0]
        for bound in (False, True)
    ]
    return [list(each.shape) for each in hidden], [each.tolist() for each in hidden]


def sentences():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(exported(MINILM, "feature-extraction")), backend="onnx")
    vectors = model.encode(TEXTS, batch_size=2, normalize_embeddings=True)
    return np.argsort(vectors @ vectors[0]).tolist(), vectors.tolist()


def t5():
    from optimum.onnxruntime import ORTModelForSeq2SeqLM

    folder = exported("google-t5/t5-small", "text2text-generation-with-past")
    inputs = tokenised(folder, [f"translate English to German: {text}" for text in TEXTS])
    return generated(ORTModelForSeq2SeqLM.from_pretrained(folder), inputs, num_beams=2)


def whisper():
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor

    from tests.compat.clients import VOWELS, vowel

    folder = exported("openai/whisper-tiny", "automatic-speech-recognition-with-past")
    sound = np.concatenate(list(map(vowel, VOWELS)))
    inputs = AutoFeatureExtractor.from_pretrained(folder)(sound, sampling_rate=16000, return_tensors="pt")
    return generated(ORTModelForSpeechSeq2Seq.from_pretrained(folder), inputs, language="en")


def smollm2():
    from optimum.onnxruntime import ORTModelForCausalLM

    folder = exported("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past")
    inputs = tokenised(folder, ["The capital of France is", "Once"], padding_side="left")
    return generated(ORTModelForCausalLM.from_pretrained(folder), inputs, do_sample=False)


PROGRAMS = {program.__name__: program for program in (features, sentences, t5, whisper, smollm2)}

if __name__ == "__main__":
    decisions, numbers = PROGRAMS[sys.argv[1]]()
    print(json.dumps([sys.modules["onnxruntime"].__name__, decisions, numbers]))
