// A model of VNNI's instructions, at any width, after the pseudocode in Intel's manual.

template <class Element, class Vector>
INLINE Element element(const Vector& x, int index) {
    return load<Element>(reinterpret_cast<const char*>(&x) + index * sizeof(Element));
}

// Adds to each lane the products of its elements, and wraps.
template <class First, class Second, class Vector>
INLINE Ints add_products(Ints sum, const Vector& a, const Ints& b) {
    constexpr int kCount = 4 / sizeof(First);
    auto lanes = Words(sum);
    for (int i = 0; i < kCount * kLanes; i++) lanes[i / kCount] += element<First>(a, i) * element<Second>(b, i);
    return Ints(lanes);
}

INLINE Ints dot_bytes(Ints sum, Words a, Ints b) { return add_products<uint8_t, int8_t>(sum, a, b); }
INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) { return add_products<int16_t, int16_t>(sum, a, b); }
