// For levels without matrix tiles. The tile kernels are templates that such a level never uses.
#pragma once

namespace kt {
namespace {

constexpr bool kHasTiles = false;
class Tiles;

}  // namespace
}  // namespace kt
