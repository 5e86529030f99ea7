"""Topic words and topic inference with a fitted LDA model."""

from tavae_dist.data.corpus import FloatArray, IntArray, Split
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.errors import InputError
from tavae_dist.generation.text_generator import TextGenerator
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.topics.conditions import Conditions

_CANNOT_GENERATE_MESSAGE = (
    "model=lda cannot generate sentences, because LDA does not model word order. "
    "Use `tavae topics` to list its topics."
)


class LdaTextGenerator(TextGenerator):
    is_bag_of_words = True

    def __init__(self, vocabulary: Vocabulary, lda: Conditions) -> None:
        self.vocabulary = vocabulary
        self.lda = lda
        self.topic_count = lda.topic_count
        self.topic_names = []

    def get_top_word_ids(self, word_count: int) -> IntArray:
        return self.lda.get_top_word_ids(word_count, self.vocabulary)

    def infer_mixtures(self, split: Split) -> FloatArray:
        return self.lda.infer_topics(split, self.vocabulary)

    def generate_from_prior(
        self, sentence_count: int, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        raise InputError(_CANNOT_GENERATE_MESSAGE)

    def generate_from_mixtures(
        self, mixtures: FloatArray, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        raise InputError(_CANNOT_GENERATE_MESSAGE)
