// A model's steps as ops. This needs no GPU.
#pragma once

#include <any>
#include <map>

#include <kjit/kjit.hpp>

#include "model/config.hpp"

namespace kjit::models {

class ComposedPlan {
 public:
  /// As in a CacheLayout.
  struct Options {
    bool batch_invariant;
    bool shares_keys;
    std::span<const int> taps;
  };

  /// The config must outlive it.
  ComposedPlan(const ModelConfig& config, Arch arch, DType cache_dtype, int max_context,
               const Options& options = {});

  /// On all cores. Until then it has the ops' specs alone.
  void compile(const Compiler& compiler);

  /// As JSON, each once.
  std::vector<std::string> specs() const;

  /// An op that the steps with the same spec share.
  template <class Spec>
  struct Shared {
    const Op<Spec>& operator*() const { return op->value(); }
    explicit operator bool() const { return op != nullptr; }

    std::shared_ptr<std::optional<Op<Spec>>> op;
  };

  /// With an op that has a residual, it first adds its x to the hidden state: under a norm, if that has a
  /// weight.
  struct Normalize {
    const Norm& step;
    Norm post;
    Shared<RmsNormSpec> op;
  };

  /// Of x and the side input.
  struct Sum {
    Shared<RowwiseSpec> op;
  };

  /// Copies the hidden state out.
  struct Tap {
    int index;
  };

  /// A Gather or a Keep, which need no op.
  struct Collect {};

  /// One slab's, by one of the two ops.
  struct Product {
    Weight weight;
    Shared<LinearSpec> plain;
    Shared<QuantLinearSpec> packed;
  };

  struct Project {
    const Projection& step;
    std::vector<Product> products;
    Shared<RowwiseSpec> gate;  // if it is not the product's own
  };

  struct Attend {
    const Attention& step;
    std::map<Reach, Shared<QkvPostprocessSpec>> rotate_and_cache;
    Shared<PrefillAttentionSpec> many;
    Shared<PrefillAttentionSpec> widened;  // the same for pages that were widened from FP8
    Shared<DecodeAttentionSpec> one;       // its bits are not the other's, so a batch_invariant plan has none
    Shared<PrefillAttentionSpec> shared;   // this and the next, if it can read shared keys once
    Shared<MergeAttentionSpec> merge;
    Shared<GatedNormSpec> gate;
  };

  struct Recur {
    const DeltaNet& step;
    Shared<CausalConvSpec> convolve;
    Shared<DeltaRuleSpec> rule;
    Shared<GatedNormSpec> gate;
  };

  struct Scan {
    const Mamba& step;
    Shared<CausalConvSpec> convolve;
    Shared<Mamba2Spec> rule;
    Shared<GatedNormSpec> gate;
  };

  struct GateByToken {
    const TokenGate& step;
    Shared<EmbeddingSpec> embed;
    Project project;
    Shared<EmbeddingSpec> look_up;
    Shared<RowwiseSpec> gate;
  };

  struct AttendToLatents {
    const Mla& step;
    Shared<LatentAttentionSpec> attend;
    Shared<RmsNormSpec> normalize_query;
    std::optional<Project> query;
  };

  struct Mix {
    const Moe& step;
    Project router;
    Shared<RouteExpertsSpec> route;
    Shared<ExpertsSpec> experts;
    std::vector<Project> shared;  // none, or its two
  };

  static constexpr int hidden_state = -1;  // in place of a buffer

  struct Call {
    std::variant<Normalize, Sum, Project, Attend, AttendToLatents, Recur, Scan, Mix, GateByToken, Tap,
                 Collect>
        how;
    const Step* step;  // unless it is no step's, as the head's norm is not
    int from;          // the buffer of x
    int to;            // and that of y, which is scratch if the op itself adds to the hidden state
    int side = from;
  };

  Shared<EmbeddingSpec> embed;
  std::vector<Call> calls;  // up to the head's norm
  int buffers = 0;
  Product head;
  std::map<std::string_view, Kernel> kernels;  // that are no op
  int widest = 0;                              // of any buffer
  int widest_ungated = 0;                      // of the products whose gate is not their own
  std::string unrounded;  // a weight whose inputs its checkpoint rounds, and the op cannot

 private:
  struct Wanted {
    std::any op;
    std::function<void(const Compiler&)> compile;
  };

  template <class Spec>
  Shared<Spec> want(Spec spec);

  /// A term that the next norm of the hidden state adds to that.
  struct Term {
    int buffer;
    Norm post{};
  };

  void lower(const Layer& layer, const Step& step);
  Project lower(const Projection& step, bool adds, std::optional<DType> output_dtype = {});
  Attend lower(const Attention& step, bool adds);
  AttendToLatents lower(const Mla& step, bool adds);
  Recur lower(const DeltaNet& step, bool adds);
  Scan lower(const Mamba& step, bool adds);
  GateByToken lower(const TokenGate& step, bool adds);
  Mix lower(const Moe& step, bool adds);
  Collect lower(const Gather& step, bool adds);
  static Collect lower(const Keep& /*step*/, bool /*adds*/) { return {}; }

  /// Gives the buffer of its y. `reader` is the one projection that takes that, if there is one.
  int normalize(const Norm& norm, int from, const Step* step = nullptr, const Projection* reader = nullptr);

  /// Gives its buffer.
  int sum(int from, int side);

  /// Leaves the hidden state whole.
  void add_term();
  int free_buffer();

  /// `epilogue` lacks the sizes.
  Product product_of(const Weight& weight, LinearSpec epilogue);

  const ModelConfig& config_;
  Arch arch_;
  int hidden_;
  DType cache_dtype_;
  bool batch_invariant_;
  bool shares_keys_;
  std::vector<Reach> reaches_;
  std::map<Value, int> live_{
      {Value::hidden, hidden_state}};  // the values that are still to be read, and their buffers
  std::optional<Term> term_;
  std::map<std::string, Wanted> wanted_;
};

/// Whether a step's op writes the hidden state in its own kernel.
inline bool adds_itself(const Step& step) {
  return step.adds() && !step.all_reduce &&
         (step.as<Projection>() != nullptr || step.as<Moe>() != nullptr || step.as<Gather>() != nullptr);
}

/// What a packed weight's inputs are multiplied as.
Activation activation_for(const Packing& packing, Arch arch);

// The kernels that are no op.
Program tokens_program();
Program widen_program();
bool has_joint_norms(const ModelConfig& config);
Program joint_norm_program();
Program latent_program(const Mla& step);
Program logits_program(const ModelConfig& config);

}  // namespace kjit::models
