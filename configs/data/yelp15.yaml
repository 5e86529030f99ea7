# Yelp reviews from 2015, labeled with their star ratings, in the sample of Yang et al. (2017).
name: yelp15
preparation_version: 1
lines: labelled
pretokenized: true
max_length: 150
max_words: 20000
topic_min_documents: 100
download:
  url: https://raw.githubusercontent.com/fangleai/Implicit-LVM/ac2d587eb93cb61478b4d25b4f4b4c1f4d0c690d/lang_model_yelp/data
  files:
    train.txt:
      path: yelp.train.txt
      git_blob: 2c4c802349fd14b932d2dead17846ca6b4e1b870
    valid.txt:
      path: yelp.valid.txt
      git_blob: 5280a264fbc11a7795cef76bb79541d67e65c568
    test.txt:
      path: yelp.test.txt
      git_blob: 8c61afcb9c034eb53cc390c315c276fbdbed5a19
