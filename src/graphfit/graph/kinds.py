"""Families of op kinds that behave alike."""


def named(names: str) -> frozenset[str]:
    return frozenset(names.split())


# One tensor in; each element of the result depends on that element alone, and has the same type.
UNARY = named(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
    "HardSwish LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus "
    "Softsign Sqrt Swish Tan Tanh ThresholdedRelu"
)
# All inputs broadcast, and the result has the type of the first.
ARITHMETIC = named("Add BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Pow PRelu Sub Sum")
# All inputs broadcast, and the result is boolean.
PREDICATES = named("And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Or Xor")
BROADCASTING = ARITHMETIC | PREDICATES | {"Where"}
ELEMENTWISE = UNARY | BROADCASTING | {"Cast", "Clip"}
COMMUTATIVE = named("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Xor")
# The elements of the first input, in the same order, under another shape.
RESHAPING = named("Flatten Reshape Squeeze Unsqueeze")
REDUCTIONS = named(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)
RANDOM = named("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
# They mark where a model is quantized, which engines and targets read. Computing them away loses that.
QUANTIZING = named("DequantizeLinear DynamicQuantizeLinear QuantizeLinear")
