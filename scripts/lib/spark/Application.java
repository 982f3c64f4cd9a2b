import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.apache.spark.SparkConf;
import org.apache.spark.api.java.JavaSparkContext;

/** Runs a job on its executors, waits for a file to appear, and then succeeds or fails as the file says. */
public final class Application {
  public static void main(String[] args) throws Exception {
    Path order = Path.of(args[0]);
    try (JavaSparkContext spark = new JavaSparkContext(new SparkConf())) {
      int sum = spark.parallelize(List.of(1, 2, 3, 4), 4).map(n -> n * n).reduce(Integer::sum);
      System.out.println("The sum of the squares is " + sum);
      while (!Files.exists(order)) {
        Thread.sleep(100);
      }
      if (Files.readString(order).strip().equals("fail")) {
        throw new IllegalStateException("the ledger does not balance");
      }
    }
  }
}
