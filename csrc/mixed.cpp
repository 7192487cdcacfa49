#include "mixed.h"

#include <algorithm>
#include <map>
#include <utility>

#include "check.h"
#include "linear.h"
#include "tensors.h"

namespace tercel {

MixedMatrix::MixedMatrix(std::vector<Matrix> matrices, bool gated) : parts(std::move(matrices)), gated(gated) {
    require(!parts.empty(), "a matrix needs at least one part");
    require(!gated || (parts.size() == 2 && parts[0].weights().width == parts[1].weights().width),
            "a gated matrix needs two equal parts");
    inputs = parts[0].weights().inputs;
    int64_t outputs = 0;
    for (const Matrix& part : parts) {
        require_equal(part.weights().inputs, inputs, "a part's input count");
        outputs += part.weights().width;
    }
    width = bounded(gated ? outputs / 2 : outputs, 1, kSizeLimit, "the output count");
}

MixedGroup::MixedGroup(std::vector<MixedMatrix> matrices) : members(std::move(matrices)) {
    require(!members.empty(), "a group needs at least one matrix");
    for (const MixedMatrix& member : members) {
        require(member.inputs == members[0].inputs && member.width == members[0].width,
                "the matrices of a group must have one shape");
    }
}

Tensor linear(Machine& machine, const Tensor& x, const MixedMatrix& matrix, const Norm* norm, const Tensor* residual) {
    std::vector<Tensor> results;
    for (const Matrix& part : matrix.parts) results.push_back(linear(machine, x, part, norm, nullptr));
    std::vector<const Tensor*> columns;
    for (const Tensor& result : results) columns.push_back(&result);
    Tensor out = matrix.gated ? swiglu(machine, results[0], results[1]) : concat(machine, columns, 1);
    if (residual) return add(machine, out, *residual);
    return out;
}

Tensor grouped_linear(Machine& machine, const Tensor& x, const MixedGroup& group, std::span<const int32_t> members,
                      const int32_t* rows) {
    require_equal(x.width, group.members[0].inputs, "the input's width");
    if (!rows) require_equal(members.size(), x.rows, "the number of members");
    Tensor out = new_tensor(members.size(), group.members[0].width);
    std::map<int, std::vector<int>> pairs_by_member;
    for (int pair = 0; pair < out.rows; pair++)
        pairs_by_member[bounded(members[pair], 0, group.members.size(), "member")].push_back(pair);
    for (const auto& [member, pairs] : pairs_by_member) {
        std::vector<int64_t> sources;
        for (int pair : pairs) sources.push_back(rows ? rows[pair] : pair);
        const Tensor result = linear(machine, take(machine, x, sources), group.members[member], nullptr, nullptr);
        for (int row = 0; row < result.rows; row++) std::copy_n(result.row(row), out.width, out.row(pairs[row]));
    }
    return out;
}

}  // namespace tercel
