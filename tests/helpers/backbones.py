"""Random checkpoints in the published layouts, and reference outputs from transformers."""

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from snap_exporter.backbones.download import limit_hub_timeouts

limit_hub_timeouts()  # for the downloads of transformers

WAVLM_LARGE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "feat_extract_norm": "layer",
    "do_stable_layer_norm": True,
    "conv_bias": False,
}
TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "conv_dim": [32] * 7,
    "num_conv_pos_embedding_groups": 4,
}


def save_random_wavlm(directory, prefix="", old_names=True, **settings):
    """Save and return a WavLM. Norms, biases and gates are perturbed, to expose wiring errors."""
    torch.manual_seed(0)
    model = transformers.WavLMModel(transformers.WavLMConfig(**WAVLM_LARGE | settings)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "rel_pos" in name or "rel_attn" in name:
                parameter += torch.randn_like(parameter)
            elif parameter.ndim == 1 or "original0" in name:
                parameter += 0.1 * torch.randn_like(parameter)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if old_names:
            name = name.replace("parametrizations.weight.original0", "weight_g")
            name = name.replace("parametrizations.weight.original1", "weight_v")
        tensors[prefix + name] = tensor
    model.config.save_pretrained(directory)
    torch.save(tensors, directory / "pytorch_model.bin")
    return model


def save_random_w2v_bert(directory, prefix=""):
    torch.manual_seed(0)
    sizes = {key: TINY[key] for key in TINY if "conv" not in key}
    config = transformers.Wav2Vec2BertConfig(**sizes, initializer_range=0.1)
    model = transformers.Wav2Vec2BertModel(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    config.save_pretrained(directory)
    tensors = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    save_file(tensors, directory / "model.safetensors")
    return model


def compute_w2v_bert_input(blocks):
    extractor = transformers.SeamlessM4TFeatureExtractor()
    return extractor(list(blocks), sampling_rate=16_000, return_tensors="pt").input_features


def normalize_variance(blocks):
    return (blocks - blocks.mean(axis=1, keepdims=True)) / blocks.std(axis=1, keepdims=True)


def load_whisper_encoder_and_input(name, revision, blocks):
    """Return the encoder, with its 30 s position table truncated, and the mel input."""
    encoder = transformers.WhisperModel.from_pretrained(name, revision=revision).encoder.eval()
    extractor = transformers.WhisperFeatureExtractor()
    audio = list(0.1 * normalize_variance(blocks))
    mel = extractor(audio, sampling_rate=16_000, padding="longest", return_tensors="pt")
    frames = mel.input_features.shape[-1] // 2
    encoder.config.max_source_positions = frames
    table = encoder.embed_positions.weight[:frames]
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(table)
    return encoder, mel.input_features


def compute_reference_taps(model, inputs, encoder):
    """Return the mean-pooled taps of `encoder.layers`, then those of `encoder.neurons`."""
    neurons = []
    for name, module in model.named_modules():
        if name.endswith(("fc2", "output_dense")):
            module.register_forward_pre_hook(lambda _, arguments: neurons.append(arguments[0]))
    with torch.no_grad():
        states = model(torch.as_tensor(inputs), output_hidden_states=True).hidden_states
    taps = [
        *(states[layer] for layer in encoder.layers),
        *(neurons[layer - 1] for layer in encoder.neurons),
    ]
    return [np.asarray(tap.mean(dim=1)) for tap in taps]


def save_fixed_wavlm(directory):
    """Save a WavLM whose weights do not depend on the torch, transformers or numpy version."""
    save_random_wavlm(directory, **TINY)
    tensors = torch.load(directory / "pytorch_model.bin")
    for name, tensor in tensors.items():
        noise = np.random.RandomState(list(name.encode())).normal(0, 0.1, tensor.shape)
        tensor.copy_(torch.tensor(noise + name.endswith("norm.weight")))
    torch.save(tensors, directory / "pytorch_model.bin")
