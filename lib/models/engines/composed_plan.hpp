// A model's steps as ops. This needs no GPU.
#pragma once

#include <any>
#include <map>

#include <kjit/kjit.hpp>

#include "models/config.hpp"

namespace kjit::models {

class ComposedPlan {
 public:
  /// The config must outlive it.
  ComposedPlan(const ModelConfig& config, Arch arch, DType cache_dtype, int max_context,
               bool batch_invariant = false);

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

  /// It first adds the x of a PostNorm or a Sum before it to the hidden state, if there is one.
  struct Normalize {
    const Norm& step;
    Weight post_weight;
    bool adds;
    Shared<RmsNormSpec> op;
  };

  /// One slab's, by one of the two ops.
  struct Product {
    Weight weight;
    Shared<LinearSpec> plain;
    Shared<QuantLinearSpec> packed;
  };

  struct Project {
    const Projection& step;
    std::vector<Product> products;
    Shared<GatedNormSpec> gate;  // if it is not the product's own
  };

  struct Attend {
    const Attention& step;
    std::map<Reach, Shared<QkvPostprocessSpec>> rotate_and_cache;
    Shared<PrefillAttentionSpec> many;
    Shared<DecodeAttentionSpec> one;  // its bits are not the other's, so a batch_invariant plan has none
    Shared<GatedNormSpec> gate;
  };

  struct Recur {
    const Delta& step;
    Shared<CausalConvSpec> convolve;
    Shared<DeltaRuleSpec> rule;
    Shared<GatedNormSpec> gate;
  };

  struct AttendToLatents {
    const Latent& step;
    Shared<LatentAttentionSpec> attend;
    Shared<RmsNormSpec> normalize_query;
    std::optional<Project> query;
  };

  struct Mix {
    const Mixture& step;
    Project router;
    Shared<RouteExpertsSpec> route;
    Shared<ExpertsSpec> experts;
    std::vector<Project> shared;  // none, or its two
  };

  /// What comes before and after `latent_attention`. All of a model's layers share them.
  struct LatentKernels {
    Kernel prepare;
    Kernel absorb;
    Kernel expand;
  };

  using Call = std::variant<Normalize, Project, Attend, AttendToLatents, Recur, Mix, Sum>;

  Shared<EmbeddingSpec> embed;
  std::vector<Call> calls;  // up to the head's norm
  Product head;
  std::optional<Kernel> cap_logits;
  std::optional<Kernel> count_from;
  std::optional<Module> token_kernels;
  std::optional<LatentKernels> latent_kernels;
  Shared<SampleSpec> sample;
  int widest = 0;         // of any x
  std::string unrounded;  // a weight whose inputs its checkpoint rounds, and the op cannot

 private:
  struct Wanted {
    std::any op;
    std::function<void(const Compiler&)> compile;
  };

  template <class Spec>
  Shared<Spec> want(Spec spec);

  void lower(const Norm& step);
  void lower(const PostNorm& step);
  void lower(const Projection& step);
  void lower(const Attention& step);
  void lower(const Latent& step);
  void lower(const Delta& step);
  void lower(const Mixture& step);
  void lower(Sum step);
  Project project(const Projection& step, std::optional<DType> output_dtype = {});
  void normalize(const Norm& step, Weight post_weight, bool adds, std::optional<int> fp8_group_size = {});

  /// `epilogue` lacks the sizes.
  Product product_of(const Weight& weight, LinearSpec epilogue);

  const ModelConfig& config_;
  Arch arch_;
  int hidden_;
  DType cache_dtype_;
  bool batch_invariant_;
  std::vector<Reach> reaches_;
  Weight post_weight_;
  bool norm_adds_ = false;
  std::map<std::string, Wanted> wanted_;
};

/// What a packed weight's inputs are multiplied as.
Activation activation_for(const Packing& packing, Arch arch);

// The kernels that are no op.
Program tokens_program();
Program latent_program(const Latent& step);
Program logits_program(const ModelConfig& config);

}  // namespace kjit::models
