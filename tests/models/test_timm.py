"""timm backbones, with random weights: nothing is downloaded."""

import numpy as np
import pytest
import timm
import torch

import gazetrain
from gazedata import UsageError, open_shards
from gazedata.geometry import angle_between_deg
from gazetrain.models import find_model
from gazetrain.models.timm_backbone import TimmBackbone
from support.predictors import moving_face

CNN, VIT = "timm/mobilenetv4_conv_small", "timm/vit_tiny_patch16_224"


@pytest.mark.parametrize("name", [CNN, VIT])
def test_validation_evaluate_predict_and_onnx_agree(name, people, finder, tmp_path):
    options = {"model": name, "init": "none", "epochs": 2, "batch_size": 8, "device": "cpu"}
    run = gazetrain.train(
        people, tmp_path, val_subject="p00", set={"precision": "float32"}, **options
    )
    evaluation = gazetrain.evaluate(run, people, device="cpu")
    validated_deg = run.result.validation_error_deg
    assert evaluation.scores.mean_error_deg == pytest.approx(validated_deg, abs=0.01)

    gazetrain.export(run, tmp_path / "model.onnx")
    samples = [sample for sample in open_shards(people) if sample.subject == "p00"]
    images = np.stack([sample.image for sample in samples])
    labels = np.stack([sample.labels.gaze for sample in samples])
    (frame,), live = moving_face(1), []
    for model in (run.folder, tmp_path / "model.onnx"):
        predictor = gazetrain.load_predictor(model, device="cpu")
        gazes = predictor.backend(images)["gaze"]
        assert gazes.std(axis=0).max() > 0
        assert angle_between_deg(gazes, labels).mean() == pytest.approx(validated_deg, abs=0.01)
        live += [face.gaze for face in predictor(frame)]
    assert angle_between_deg(*live) < 0.01


@pytest.mark.parametrize(("name", "mean", "std"), [(CNN, 0.485, 0.229), (VIT, 0.5, 0.5)])
def test_a_backbone_gets_its_own_input_statistics(name, mean, std):
    backbone, seen = TimmBackbone(name, (32, 32)).eval(), []
    backbone.net.register_forward_pre_hook(lambda net, inputs: seen.append(inputs[0]))
    backbone(torch.ones(1, 3, 32, 32))
    assert seen[0][0, 0, 0, 0] == pytest.approx((1 - mean) / std)


def test_a_transformer_is_fine_tuned_more_gently_and_weights_carry_their_terms():
    cnn, vit = (find_model(name) for name in (CNN, VIT))
    assert vit.recipes("custom")["strong"].lr < cnn.recipes("custom")["strong"].lr
    assert timm.get_pretrained_cfg(CNN.removeprefix("timm/")).license in cnn.pretrained.terms


@pytest.mark.parametrize("backbone", [CNN, VIT])
def test_eye_band_takes_a_timm_backbone(backbone, people, tmp_path):
    options = {"model": "eye-band", "init": "none", "epochs": 1, "device": "cpu"}
    run = gazetrain.train(people, tmp_path, set={"model.backbone": backbone}, **options)
    error_deg = gazetrain.evaluate(run, people, device="cpu").scores.mean_error_deg
    assert error_deg == pytest.approx(run.result.validation_error_deg, abs=0.05)


@pytest.mark.parametrize("name", ["mobilenetv4_conv_smal", "hf-hub:someone/model", "local-dir:/"])
def test_only_timms_own_names_are_taken(name):
    with pytest.raises(UsageError, match=r"huggingface\.co/timm"):
        find_model(f"timm/{name}").build(32)
