# WMT17 news, as prepared by Guo et al. (2018) and published with Texygen.
name: emnlp_news
preparation_version: 1
lines: whole
pretokenized: true
valid_share: 0.02
download:
  url: https://raw.githubusercontent.com/geek-ai/Texygen/3104e22ac75f3cc2070da2bf5e2da6d2bef149ad/data
  files:
    train.txt:
      path: emnlp_news.txt
      git_blob: 538653e5f946b6f76e2b729c5aaa7507152354a3
    test.txt:
      path: testdata/test_emnlp.txt
      sha256: 03c646d08f766f4140443db4419b1f0ee292bc0db514208873e9f2e166b95bd2
