"""Elementwise ops in place that PyTorch has no rule for. They write straight into the batch."""

from batchrules.authoring import Family, aten

family = Family("in_place")

family.in_place(aten.addcdiv_, aten.addcmul_, aten.clamp_, aten.lerp_, aten._add_relu_, aten.gelu_)
family.in_place(aten.div_, aten.floor_divide_, aten.fmod_, aten.remainder_)
family.in_place(aten.float_power_, aten.ldexp_, aten.pow_, aten.square_, aten.hypot_, aten.xlogy_)
family.in_place(aten.eq_, aten.ne_, aten.lt_, aten.le_, aten.gt_, aten.ge_)
family.in_place(aten.igamma_, aten.igammac_, aten.polygamma_)
family.in_place(aten.conj_physical_, aten.heaviside_, aten.nextafter_)

# Other names for ops that have a rule.
family.composite(
    aten.clip_, aten.divide_, aten.fix_, aten.negative_, aten.subtract_, aten.not_equal_
)
family.composite(aten.less_, aten.less_equal_, aten.greater_, aten.greater_equal_)
