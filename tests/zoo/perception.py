"""Detection, speech and embedding models, with inputs of changing sizes."""

import functools

import torch
import torchvision
import transformers
from torchvision.models import detection

from zoo import small
from zoo.trial import Case

SIZES = ((64, 96), (128, 160), (96, 64), (160, 128), (96, 128), (128, 96))
LENGTHS = (5, 9, 7, 12, 6, 11)
ROWS = (2, 3, 4, 2, 5, 3)

RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4, "layer_type": "basic"}
WAVES = {"conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_feat_extract_layers": 2}
WAVES["num_conv_pos_embeddings"] = 8
PATCHES = {"image_size": 32, "patch_size": 8}


def of_transformers(name, changes):
    kind = getattr(transformers, name)
    return small.scrambled(kind(small.configuration(kind.config_class, changes)))


def backbone(kind, *stages):
    return {"backbone_config": getattr(transformers, kind)(**RESNET, out_indices=list(stages))}


def of_torchvision(kind, **settings):
    features = torch.nn.Sequential(
        torchvision.ops.Conv2dNormActivation(3, 8, stride=4),
        torchvision.ops.Conv2dNormActivation(8, 32, stride=4),
    )
    features.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    settings["rpn_anchor_generator" if kind is detection.FasterRCNN else "anchor_generator"] = anchors
    return small.scrambled(kind(features, num_classes=3, min_size=64, max_size=128, **settings))


def detect(model, turn, device):
    outputs = model(pixel_values=torch.randn(1, 3, *SIZES[turn]).to(device))
    return outputs.logits, outputs.pred_boxes


def detect_in_list(model, turn, device):
    return model([torch.rand(3, *SIZES[turn]).to(device)])


def hear(model, turn, device):
    return model(input_values=torch.randn(1, 40 * LENGTHS[turn]).to(device))


def transcribe(model, inputs):
    settings = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    result = model.generate(inputs, **settings)
    return result.sequences, result.logits


def transcribe_window(model, _turn, device):
    return transcribe(model, torch.randn(1, 8, 40).to(device))


def transcribe_wave(model, turn, device):
    return transcribe(model, torch.randn(1, 500 * LENGTHS[turn]).to(device))


def texts(turn, device):
    """Each row after the first is padded."""
    tokens = torch.randint(3, 90, (ROWS[turn], LENGTHS[turn]))
    tokens[1:, -2:] = 0
    return {"input_ids": tokens.to(device), "attention_mask": (tokens > 0).long().to(device)}


def embed_texts(model, turn, device):
    return model(**texts(turn, device))


def embed_pictures(model, turn, device):
    return model(pixel_values=torch.randn(ROWS[turn], 3, 32, 32).to(device))


def embed_both(model, turn, device):
    return model(**texts(turn, device), pixel_values=torch.randn(ROWS[turn], 3, 32, 32).to(device))


TRANSFORMERS = {
    "DetrForObjectDetection": (detect, backbone("ResNetConfig", 4) | {"num_queries": 6}),
    "DeformableDetrForObjectDetection": (
        detect,
        backbone("ResNetConfig", 3, 4) | {"num_queries": 6, "num_feature_levels": 2},
    ),
    "RTDetrForObjectDetection": (
        detect,
        backbone("RTDetrResNetConfig", 2, 3, 4)
        | {"encoder_in_channels": [16, 16, 32], "decoder_in_channels": [32] * 3}
        | {"encoder_hidden_dim": 32, "num_queries": 6, "num_labels": 3},
    ),
    "YolosForObjectDetection": (detect, {"image_size": [64, 64], "num_detection_tokens": 6}),
    "HubertModel": (hear, WAVES),
    "MoonshineForConditionalGeneration": (
        transcribe_wave,
        {"partial_rotary_factor": 0.5, "encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    ),
    "Wav2Vec2ForCTC": (hear, WAVES),
    "WavLMModel": (hear, WAVES),
    "WhisperForConditionalGeneration": (
        transcribe_window,
        {"num_mel_bins": 8, "max_source_positions": 20, "begin_suppress_tokens": [1]},
    ),
    "BertModel": (embed_texts, {}),
    "CLIPModel": (embed_both, {"vision_config": PATCHES}),
    "Dinov2Model": (embed_pictures, PATCHES),
    "ModernBertModel": (embed_texts, {}),
    "MPNetModel": (embed_texts, {}),
    "SiglipModel": (embed_both, {"vision_config": PATCHES, "text_config": {"projection_size": 32}}),
    "T5EncoderModel": (embed_texts, {}),
    "XLMRobertaModel": (embed_texts, {}),
}
CASES = {
    "FasterRCNN": Case(functools.partial(of_torchvision, detection.FasterRCNN), detect_in_list),
    "RetinaNet": Case(
        functools.partial(of_torchvision, detection.RetinaNet, score_thresh=0.01), detect_in_list
    ),
} | {
    name: Case(functools.partial(of_transformers, name, changes), request)
    for name, (request, changes) in TRANSFORMERS.items()
}
