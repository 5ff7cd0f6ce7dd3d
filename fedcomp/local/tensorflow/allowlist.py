"""What a graph from a file or another party may hold. Whatever is not listed is refused."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

# TensorFlow makes a resource of this name anew each time, and frees it with its last handle.
ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"

# These name shared state, devices or runtime options, which include paths to write to.
BLANK_ATTRIBUTES = frozenset(
    {"allowed_devices", "config", "config_proto", "container", "executor_type", "shared_name"}
)

# No operation has a name of this form, so a function can neither pose as one nor be run as one.
_FUNCTION_NAME = re.compile(r"fn_[0-9]+")
_MAX_CALL_DEPTH = 64
_DT_RESOURCE, _DT_VARIANT = 20, 21
_LAST_VALUE_DTYPE = 100  # Those above are references.

_STRUCTURE = """
    Assert Case CheckNumerics CheckNumericsV2 Const EnsureShape FakeParam Identity IdentityN If
    NoOp OptionalFromValue OptionalGetValue OptionalHasValue OptionalNone PartitionedCall
    Placeholder PlaceholderWithDefault PreventGradient Snapshot StatefulPartitionedCall
    StatelessCase StatelessIf StatelessWhile StopGradient ToBool While
"""
_ARITHMETIC = """
    Abs Acos Acosh Add AddN AddV2 All Angle Any ApproximateEqual ArgMax ArgMin Asin Asinh Atan
    Atan2 Atanh BesselI0e BesselI1e Betainc Bincount Bitcast BitwiseAnd BitwiseOr BitwiseXor
    Bucketize Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Cross Cumprod Cumsum
    CumulativeLogsumexp DenseBincount Digamma Div DivNoNan Equal Erf Erfc Erfinv EuclideanNorm Exp
    Expm1 FFT FFT2D Floor FloorDiv FloorMod Greater GreaterEqual HistogramFixedWidth IFFT IFFT2D
    IRFFT IRFFT2D Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeftShift Less LessEqual
    Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Max Maximum Mean Min Minimum Mod Mul MulNoNan
    Ndtri Neg NextAfter NotEqual Polygamma PopulationCount Pow Prod RFFT RFFT2D Real RealDiv
    Reciprocal ReciprocalGrad RightShift Rint Round Rsqrt RsqrtGrad SegmentMax SegmentMean
    SegmentMin SegmentProd SegmentSum Select SelectV2 Sigmoid SigmoidGrad Sign Sin Sinh Sqrt
    SqrtGrad Square SquaredDifference Sub Sum Tan Tanh TanhGrad TruncateDiv TruncateMod
    UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum Xdivy Xlog1py
    Xlogy Zeta
"""
_ARRAYS = """
    BatchToSpaceND BroadcastArgs BroadcastGradientArgs BroadcastTo ConcatOffset ConcatV2
    ConjugateTranspose DepthToSpace Diag DiagPart DynamicPartition DynamicStitch ExpandDims Fill
    Gather GatherNd GatherV2 InvertPermutation ListDiff LowerBound MatrixBandPart MatrixDiagPartV3
    MatrixDiagV3 MatrixSetDiagV3 MirrorPad MirrorPadGrad NthElement OneHot OnesLike Pack Pad PadV2
    RaggedGather RaggedRange RaggedTensorToSparse RaggedTensorToTensor Range Rank Reshape
    ReverseSequence ReverseV2 Roll ScatterNd Shape ShapeN Size Slice SpaceToBatchND SpaceToDepth
    SparseReorder SparseReshape SparseTensorDenseMatMul SparseToDense Split SplitV Squeeze
    StridedSlice StridedSliceGrad TensorScatterAdd TensorScatterMax TensorScatterMin
    TensorScatterSub TensorScatterUpdate TensorStridedSliceUpdate Tile TopKV2 Transpose Unique
    UniqueV2 UniqueWithCounts UniqueWithCountsV2 Unpack UnravelIndex UpperBound Where ZerosLike
    EmptyTensorList TensorListConcatV2 TensorListElementShape TensorListFromTensor TensorListGather
    TensorListGetItem TensorListLength TensorListPopBack TensorListPushBack TensorListReserve
    TensorListResize TensorListScatterIntoExistingList TensorListScatterV2 TensorListSetItem
    TensorListSplit TensorListStack
"""
_LINEAR_ALGEBRA = """
    BatchMatMul BatchMatMulV2 BatchMatMulV3 Cholesky Einsum LogMatrixDeterminant Lu MatMul
    MatrixDeterminant MatrixInverse MatrixSolve MatrixSolveLs MatrixTriangularSolve Qr
    SelfAdjointEigV2 Svd
"""
_NEURAL_NETWORKS = """
    AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BiasAdd BiasAddGrad Conv2D Conv2DBackpropFilter
    Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Elu EluGrad
    FusedBatchNormGradV3 FusedBatchNormV3 InTopKV2 L2Loss LeakyRelu LeakyReluGrad LogSoftmax
    MaxPool MaxPool3D MaxPool3DGrad MaxPoolGrad Relu Relu6 Relu6Grad ReluGrad ResizeBilinear
    ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad Selu SeluGrad Softmax
    SoftmaxCrossEntropyWithLogits Softplus SoftplusGrad Softsign SoftsignGrad
    SparseSoftmaxCrossEntropyWithLogits
"""
_RANDOMNESS = """
    Multinomial NonDeterministicInts RandomGamma RandomPoissonV2 RandomShuffle RandomStandardNormal
    RandomUniform RandomUniformInt RngReadAndSkip StatelessMultinomial StatelessRandomBinomial
    StatelessRandomGammaV3 StatelessRandomGetKeyCounter StatelessRandomNormalV2
    StatelessRandomPoisson StatelessRandomUniformFullIntV2 StatelessRandomUniformIntV2
    StatelessRandomUniformV2 StatelessShuffle StatelessTruncatedNormalV2 TruncatedNormal
"""
_STRINGS = """
    AsString DecodeBase64 DecodeCSV DecodeRaw EncodeBase64 Fingerprint ReduceJoin RegexFullMatch
    RegexReplace StaticRegexFullMatch StaticRegexReplace StringFormat StringJoin StringLength
    StringLower StringNGrams StringSplitV2 StringStrip StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Substr UnicodeDecode UnicodeEncode
"""
_VARIABLES = """
    AssignAddVariableOp AssignSubVariableOp AssignVariableOp ReadVariableOp ResourceGather
    ResourceGatherNd ResourceScatterAdd ResourceScatterMax ResourceScatterMin ResourceScatterMul
    ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterNdUpdate ResourceScatterSub
    ResourceScatterUpdate ResourceStridedSliceAssign VarHandleOp VarIsInitializedOp VariableShape
    AnonymousHashTable LookupTableFindV2 LookupTableImportV2 LookupTableSizeV2
"""
# CacheDataset is missing because it takes a file name, and OptionsDataset because it is opaque.
_DATASETS = """
    AnonymousIteratorV3 AssertCardinalityDataset BatchDatasetV2 ConcatenateDataset
    DatasetCardinality DatasetToSingleElement DummySeedGenerator FilterDataset FlatMapDataset
    GroupByWindowDataset InterleaveDataset IteratorGetNext IteratorGetNextAsOptional MakeIterator
    MapDataset PaddedBatchDatasetV2 ParallelBatchDataset ParallelInterleaveDatasetV4
    ParallelMapDatasetV2 PrefetchDataset RangeDataset ReduceDataset RepeatDataset ScanDataset
    ShardDataset ShuffleDataset ShuffleDatasetV3 SkipDataset TakeDataset TakeWhileDataset
    TensorDataset TensorSliceDataset UnbatchDataset UniqueDataset WindowDataset ZipDataset
"""

ALLOWED_OPERATIONS = frozenset(
    name
    for group in (
        _STRUCTURE,
        _ARITHMETIC,
        _ARRAYS,
        _LINEAR_ALGEBRA,
        _NEURAL_NETWORKS,
        _RANDOMNESS,
        _STRINGS,
        _VARIABLES,
        _DATASETS,
    )
    for name in group.split()
)


def called_functions(node: Any) -> Iterator[Any]:
    """Yields a NodeDef's references to functions, in a fixed order."""
    for key in sorted(node.attr):
        value = node.attr[key]
        if value.HasField("func"):
            yield value.func
        yield from value.list.func


def objections(graph: Any) -> Iterator[str]:
    """Names each thing in a GraphDef that is not pure computation."""
    if graph.library.gradient or graph.library.registered_gradients:
        yield "a table of gradients"
    # A function may call only earlier ones. That rules out recursion, and those of this process.
    depths: dict[str, int] = {}
    for function in graph.library.function:
        name = function.signature.name
        if not _FUNCTION_NAME.fullmatch(name) or name in depths:
            yield f"a function named {_shown(name)}"
        annotations = {key for argument in function.arg_attr.values() for key in argument.attr}
        if function.attr or function.signature.attr or annotations - {"_output_shapes"}:
            yield "a function with attributes"
        for node in function.node_def:
            yield from _objections_to(node, depths)
        callees = (call.name for node in function.node_def for call in called_functions(node))
        depths[name] = 1 + max((depths.get(callee, 0) for callee in callees), default=0)
        if depths[name] > _MAX_CALL_DEPTH:
            yield f"calls nested more than {_MAX_CALL_DEPTH} deep"
    for node in graph.node:
        yield from _objections_to(node, depths)


def _objections_to(node: Any, functions: Collection[str]) -> Iterator[str]:
    if node.op not in ALLOWED_OPERATIONS:
        yield _shown(node.op)
        return
    if node.device:
        yield f"{node.op} on a named device"
    if any(call.name not in functions or call.attr for call in called_functions(node)):
        yield f"{node.op} of a function that the graph has not defined"
    is_variable = node.op == "VarHandleOp"
    if is_variable and not ("shared_name" in node.attr and node.attr["shared_name"].s == ANONYMOUS):
        yield "VarHandleOp of a shared variable"
    for key, value in node.attr.items():
        must_be_blank = key in BLANK_ATTRIBUTES and not (is_variable and key == "shared_name")
        # Attributes with an underscore choose kernels, compilers and devices.
        if (
            key.startswith("_")
            or value.placeholder
            or (must_be_blank and (value.s or value.list.s))
        ):
            yield f"{node.op} with the attribute {_shown(key)}"
        for tensor in (value.tensor, *value.list.tensor):
            if tensor.dtype in (_DT_RESOURCE, _DT_VARIANT) or tensor.dtype > _LAST_VALUE_DTYPE:
                yield f"{node.op} of a handle"


def _shown(name: str) -> str:
    """The name comes from another party and may end up in a log."""
    return re.sub(r"[^A-Za-z0-9_]", "?", name[:60]) or "?"
