echo first $sample
