from graphfit.graph import dims

a, b = dims.symbol("a"), dims.symbol("b")


def test_equal_polynomials_are_equal_and_constants_are_ints():
    assert (a + b) * (a - b) == a * a - b * b
    assert (a + 3) - a == 3
    assert str(2 * a * b - 1) == "2*a*b - 1"


def test_a_quotient_is_given_only_when_it_is_exact():
    assert dims.quotient(6 * a * b + 3 * a, 3 * a) == 2 * b + 1
    assert dims.quotient(4 * a * (b + 1), b + 1) == 4 * a
    assert dims.quotient(a, 2) is None
    assert dims.quotient(a, b) is None
    assert dims.quotient(a + 2, a + 1) is None
    assert dims.quotient(0, 0) is None


def test_a_symbol_may_be_zero():
    assert dims.at_least(a + b, a)
    assert not dims.at_least(a, 1)


def test_either_of_two_symbols_may_be_the_one_that_broadcasts():
    (both,) = dims.broadcast((a,), (b,))
    assert both not in (a, b)
    assert dims.broadcast((both,), (a,)) == (both,)
    assert dims.broadcast((a, 1), (3, 1, 5)) == (3, a, 5)
    assert dims.broadcast((2,), (3,)) is None


def test_a_table_cut_to_a_length_has_that_length_once_they_are_combined():
    assert dims.broadcast((a,), (dims.minimum(a, 512),)) == (a,)
    assert dims.broadcast((dims.minimum(a, 1),), (a,)) != (dims.minimum(a, 1),)


def test_a_huge_polynomial_gives_way_to_one_of_unknown_sign():
    size = dims.product(dims.symbol(f"s{i}") - 1 for i in range(5))
    assert not size.is_named
    assert not dims.at_least(size, 0)
