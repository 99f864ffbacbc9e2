"""Models of timm and torchvision, as narrow and as shallow as their constructors allow."""

from tools.model_sweep.case import Case, images


def timm(name, side=32, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=3, **options)

    return Case(name, "timm", "vision", build, images(side))


def torchvision(name, build, side=32):
    def built():
        import torchvision

        return build(torchvision.models)

    return Case(name, "torchvision", "vision", built, images(side))


def convnext(models):
    stages = [models.convnext.CNBlockConfig(8, 16, 1), models.convnext.CNBlockConfig(16, None, 2)]
    return models.ConvNeXt(stages, stochastic_depth_prob=0.2, num_classes=3)


def efficientnet(models):
    block = models.efficientnet.MBConvConfig
    return models.EfficientNet([block(1, 3, 1, 8, 8, 2), block(2, 3, 2, 8, 16, 2)], 0.2)


def regnet(models):
    return models.RegNet(models.regnet.BlockParams([1, 1], [8, 16], [8, 8], [1, 1], [2, 2], 0.25))


def swin(models):
    return models.SwinTransformer([4, 4], 8, [2, 1], [1, 2], [4, 4], num_classes=3)


DROPS = {"drop_path_rate": 0.1}
NARROW = {"depth": 2, "embed_dim": 16}

CASES = [
    timm("test_resnet", 64),
    timm("test_efficientnet", 64, **DROPS),
    timm("test_byobnet", 64),
    timm("test_nfnet", 64),
    timm("test_convnext", 64, **DROPS),
    timm("test_mambaout", 64),
    timm("test_vit", img_size=32, **DROPS),
    timm("eva02_tiny_patch14_224", 28, img_size=28, num_heads=2, **NARROW),
    timm("xcit_nano_12_p16_224", img_size=32, num_heads=2, **NARROW),
    timm("swin_tiny_patch4_window7_224", img_size=32, window_size=4, embed_dim=8,
         depths=(2, 1), num_heads=(1, 2)),
    timm("mobilenetv3_small_050", 64),
    torchvision("ResNet", lambda m: m.ResNet(m.resnet.BasicBlock, [1, 1, 1, 1], 3), 40),
    torchvision("DenseNet", lambda m: m.DenseNet(4, (2, 2), 8, drop_rate=0.1, num_classes=3)),
    torchvision("MobileNetV2", lambda m: m.MobileNetV2(3, 0.1), 64),
    torchvision("ShuffleNetV2", lambda m: m.ShuffleNetV2([2, 2, 2], [8, 8, 16, 16, 16], 3), 64),
    torchvision("SqueezeNet", lambda m: m.SqueezeNet("1_1", 3)),
    torchvision("EfficientNet", efficientnet),
    torchvision("RegNet", regnet),
    torchvision("ConvNeXt", convnext),
    torchvision("SwinTransformer", swin),
    torchvision("VisionTransformer", lambda m: m.VisionTransformer(32, 8, 2, 2, 16, 16, 0.1, 0.1)),
]  # fmt: skip
