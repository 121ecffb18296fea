import pytest


@pytest.mark.stacks
def test_a_detector_is_sized_at_its_quotas(dry):
    result = dry("""
        from torchvision.models.detection import MaskRCNN, anchor_utils
        backbone = nn.Conv2d(3, 8, 8, stride=8)
        backbone.out_channels = 8
        anchors = anchor_utils.AnchorGenerator()
        model = MaskRCNN(backbone, 3, min_size=256, max_size=256, rpn_anchor_generator=anchors).cuda()
        for head in (model.roi_heads.box_head, model.roi_heads.mask_head):
            head.register_forward_pre_hook(lambda _, inputs: print(len(inputs[0])))
        image = torch.rand(3, 256, 256).cuda()
        boxes = torch.tensor([[9.0, 9, 99, 99]])
        target = {"boxes": boxes, "labels": torch.tensor([1]), "masks": torch.ones(1, 256, 256)}
        sum(model([image], [{name: each.cuda() for name, each in target.items()}]).values()).backward()
        with torch.no_grad():
            model.eval()([image])
    """)
    # The defaults: 512 boxes, a quarter of them positive, in training; 1,000 proposals and 100 detections after it.
    assert result.printed == ["512", "128", "1000", "100"]
    assert any("as many boxes as its settings allow" in each for each in result.footprint.assumptions)
