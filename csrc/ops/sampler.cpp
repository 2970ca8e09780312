#include "ops/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace kt {
namespace {

using Candidate = Sampler::Candidate;

constexpr auto kLikelier = [](Candidate a, Candidate b) {
  return a.weight > b.weight || (a.weight == b.weight && a.token < b.token);
};

double mass_of(std::span<const Candidate> candidates) {
  double mass = 0;
  for (const Candidate& candidate : candidates) mass += candidate.weight;
  return mass;
}

// The fewest of the likeliest that have `mass`, or else all. The least likely of them comes last.
std::span<Candidate> likeliest_with(std::span<Candidate> candidates, double mass) {
  auto first = candidates.begin(), end = candidates.end();
  while (end - first > 1) {
    const auto middle = first + (end - first) / 2;
    std::nth_element(first, middle, end, kLikelier);
    if (const double half = mass_of({first, middle}); half >= mass) {
      end = middle;
    } else {
      mass -= half;
      first = middle;
    }
  }
  return {candidates.begin(), end};
}

// Calls body(index) in order for the values that do not pass. As nearly all do, it asks of a run at
// a time, which the compiler does in vectors.
template <class Passes, class Body>
void for_each_unless(const float* values, int count, const Passes& passes, const Body& body) {
  constexpr int kRun = 64;
  for (int first = 0; first < count; first += kRun) {
    const int end = std::min(count, first + kRun);
    int passing = 0;
    for (int at = first; at < end; ++at) passing += passes(values[at]);
    if (passing == end - first) continue;
    for (int at = first; at < end; ++at) {
      if (!passes(values[at])) body(at);
    }
  }
}

// The first of the largest, or -1 if there is a NaN.
int find_best(const float* logits, int count) {
  int best = 0;
  float peak = logits[0];
  bool has_nan = false;
  for_each_unless(
      logits, count, [&](float logit) { return logit <= peak; },
      [&](int token) {
        has_nan |= std::isnan(logits[token]);
        peak = logits[best = token];
      });
  return has_nan ? -1 : best;
}

}  // namespace

int Sampler::draw(const float* logits, int count, float temperature, double top_k, double top_p,
                  double min_p, double uniform) {
  const int best = find_best(logits, count);
  if (best < 0 || std::isinf(logits[best])) return -1;
  if (top_k <= 1) return best;
  weights_.resize(count);
  double mass = kernels_.weigh_logits(logits, logits[best], temperature, count, weights_.data());
  const bool is_filtered = top_k < count || top_p < 1 || min_p > 0;
  if (top_k < count) {
    gather(0, size_t(top_k));
    mass = mass_of(candidates_);
  } else {
    // The draw lands in the likeliest `reach` of the mass, and tokens under this floor together
    // have less than the rest.
    const double reach = is_filtered ? top_p : uniform;
    gather(float(std::max((1 - reach) * mass / count, min_p)), count);
  }
  std::erase_if(candidates_, [&](Candidate each) { return each.weight < float(min_p); });
  std::span<Candidate> kept = candidates_;
  if (is_filtered) {
    kept = likeliest_with(kept, top_p * mass);
    mass = mass_of(kept);
  }
  return kept.empty() ? best : likeliest_with(kept, uniform * mass).back().token;
}

// Keeps the `most` likeliest tokens whose weight is at least `floor`, and is not zero.
void Sampler::gather(float floor, size_t most) {
  floor = std::max(floor, std::numeric_limits<float>::min());
  const auto trim = [&] {
    std::nth_element(candidates_.begin(), candidates_.begin() + most - 1, candidates_.end(),
                     kLikelier);
    candidates_.resize(most);
    return candidates_.back().weight;
  };
  candidates_.clear();
  const auto is_under = [&](float weight) { return weight < floor; };
  for_each_unless(weights_.data(), int(weights_.size()), is_under, [&](int token) {
    candidates_.push_back({weights_[token], token});
    if (candidates_.size() == 2 * most) floor = trim();
  });
  if (candidates_.size() > most) trim();
}

}  // namespace kt
