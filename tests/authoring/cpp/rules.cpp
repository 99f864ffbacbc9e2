// The worked examples, and rules for the other kinds of argument and result, in one compilation.
#include "../../../examples/cpp_rules/rules.cpp"

// As in docs/cpp-rules.md.
#include <ATen/ops/pixel_shuffle.h>
#include <batchrules.h>

using batchrules::Batched;

Batched pixel_shuffle(const Batched& images, int64_t factor) {
  return Batched(at::pixel_shuffle(images.move(), factor), 0);
}
BATCHRULES_RULE(pixel_shuffle, "aten::pixel_shuffle")

using Operands = std::vector<Batched>;

std::tuple<Operands, Batched, int64_t> shift(
    const Operands& parts,
    const std::vector<std::optional<Batched>>& absent,
    const std::optional<Batched>& offset,
    const at::Scalar& scale,
    at::ScalarType dtype) {
  Operands results;
  for (const Batched& part : parts) {
    auto rows = part.merge(-1, /*inner=*/true).mul(scale);
    auto moved = split(rows, -1, part.batch_size(), /*inner=*/true).move(-1);
    results.emplace_back((offset ? moved.add(offset->move(-1, part.ndim())) : moved).to(dtype), -1);
  }
  auto width = parts[0].value().new_zeros({}).add(parts[0].size(-1).expect_int());
  return {results, Batched::shared(width), std::count(absent.begin(), absent.end(), std::nullopt)};
}
BATCHRULES_RULE(shift, "cpp_test::shift")

void scale_in_place(const Batched& x, double factor) {
  x.move().mul_(factor);
}
BATCHRULES_RULE(scale_in_place, "cpp_test::scale_", "cpp_test::also_scale_")
