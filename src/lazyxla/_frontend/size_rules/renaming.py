"""The ops that only rename sizes, beyond those that PyTorch tags as pointwise."""

from lazyxla._frontend.size_rules.table import renames

# Elementwise ops that lack the tag.
renames("""
    _prelu_kernel _prelu_kernel_backward leaky_relu_backward hardtanh_backward hardshrink_backward softshrink_backward
    hardsigmoid_backward hardswish hardswish_backward mish_backward softplus_backward elu_backward log_sigmoid_forward
    log_sigmoid_backward rsub.Tensor complex polar floor_divide floor_divide.Scalar masked_fill.Tensor
    _standard_gamma_grad _dirichlet_grad rrelu_with_noise rrelu_with_noise_
""")

# Reductions, scans and sorts.
renames("""
    sum sum.dim_IntList nansum mean mean.dim prod prod.dim_int count_nonzero count_nonzero.dim_IntList trace
    any any.dim any.dims all all.dim all.dims _is_any_true _is_all_true
    max max.dim amax argmax min min.dim amin argmin aminmax _aminmax _aminmax.dim logsumexp hash_tensor
    var.correction std.correction var_mean.correction std_mean.correction
    linalg_vector_norm linalg__powsum norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype renorm
    cumsum cumprod logcumsumexp _logcumsumexp cummax cummin
    sort sort.stable median median.dim nanmedian nanmedian.dim mode
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
""")

# Products, distances, square systems and complex transforms.
renames("""
    mm bmm mv dot vdot linear addmm baddbmm addmv addbmm addr _addmm_activation _int_mm _trilinear
    _euclidean_dist _cdist_forward _cdist_backward
    linalg_cholesky_ex linalg_inv_ex linalg_solve_triangular cholesky_solve cholesky_inverse triangular_solve
    linalg_lu_solve linalg_matrix_exp _linalg_eigh linalg_eig _linalg_eigvals _fft_c2c
""")

# Normalizations and losses.
renames("""
    native_batch_norm native_batch_norm_backward _native_batch_norm_legit _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_with_update
    _batch_norm_no_update batch_norm_backward
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
    soft_margin_loss soft_margin_loss_backward multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_forward multilabel_margin_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
""")
renames("native_layer_norm", sizes=("normalized_shape",))

# Indexing and searching.
renames("""
    index.Tensor _unsafe_index.Tensor index_put _index_put_impl _index_put_impl_ _unsafe_index_put
    index_select index_add index_copy index_reduce index_fill.int_Scalar index_fill.int_Tensor
    take masked_scatter embedding embedding_renorm flip
    searchsorted.Tensor searchsorted.Scalar bucketize.Tensor bucketize.Scalar
    isin.Tensor_Scalar
""")
renames("masked_scatter_backward", sizes=("sizes",))
renames("tril triu", numbers=("diagonal",))

# Factories and random numbers.
renames("""
    zero_ zeros_like ones_like full_like fill.Scalar fill_.Scalar fill_.Tensor
    rand_like rand_like.generator randn_like randn_like.generator uniform_ normal_ log_normal_ exponential_ cauchy_
    geometric_ normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor random_ random_.to random_.from
    randint_like randint_like.low_dtype randint_like.generator randint_like.low_generator_dtype
    bernoulli bernoulli.p bernoulli_.float bernoulli_.Tensor native_dropout
    poisson binomial _standard_gamma _sample_dirichlet
""")
renames(
    "zeros ones full new_zeros new_ones new_full rand rand.generator randn randn.generator normal.float_float",
    sizes=("size",),
)
renames("eye eye.m", sizes=("n", "m"))
renames("linspace logspace", sizes=("steps",))
for _shape in "bartlett", "blackman", "hamming", "hann", "kaiser":
    renames(f"{_shape}_window {_shape}_window.periodic", sizes=("window_length",))
renames("hamming_window.periodic_alpha hamming_window.periodic_alpha_beta kaiser_window.beta", sizes=("window_length",))

# Only autograd calls these, with the sizes of a call that was accepted.
renames("lazyxla::recurrence_backward _thnn_fused_lstm_cell_backward_impl")
renames("_embedding_bag_per_sample_weights_backward")
renames("_embedding_bag_backward _embedding_bag_dense_backward", sizes=("num_weights",))
