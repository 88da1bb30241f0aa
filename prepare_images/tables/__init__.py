"""Tables of labels, as pandas, Excel, Kaggle and labelling tools write them."""
